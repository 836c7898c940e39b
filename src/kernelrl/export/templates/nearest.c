/* Find the $count nearest centres in a k-d tree, in order. Among equals the lower index wins. */
static void $name(const real *point, real *squared, long *found)
{
    struct { long first, stop; real bound; } waiting[$depth] = {{0, $size, 0}};
    for (long j = 0; j < $count; j++) {
        squared[j] = INFINITY;
        found[j] = 0;
    }
    for (int top = 1; top > 0;) {
        top--;
        const real bound = waiting[top].bound;
        long first = waiting[top].first, stop = waiting[top].stop;
        while (first < stop && bound <= squared[$count - 1]) {
            long centre;
            if (stop - first <= $leaf) {
                centre = $order[first++];
            } else {
                const long middle = (first + stop) / 2, axis = $axes[middle];
                centre = $order[middle];
                const real gap = point[axis] - $centres[centre * $width + axis];
                waiting[top].first = gap < 0 ? middle + 1 : first;
                waiting[top].stop = gap < 0 ? stop : middle;
                waiting[top++].bound = gap * gap > bound ? gap * gap : bound;
                if (gap < 0) stop = middle;
                else first = middle + 1;
            }
            const real here = $distance(point, centre);
            long j = $count;
            while (j > 0 && (here < squared[j - 1] || (here == squared[j - 1] && centre < found[j - 1]))) {
                if (j < $count) {
                    squared[j] = squared[j - 1];
                    found[j] = found[j - 1];
                }
                j--;
            }
            if (j < $count) {
                squared[j] = here;
                found[j] = centre;
            }
        }
    }
}
