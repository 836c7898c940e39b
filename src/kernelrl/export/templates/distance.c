/* Return the squared distance to a centre. */
static inline real $name(const real *point, long centre)
{
    real squared = 0;
    for (int k = 0; k < $width; k++) {
        const real gap = $centres[centre * $width + k] - point[k];
        squared += gap * gap;
    }
    return squared;
}
