/* Average a table under the kernel. Exponents count from the largest so far, so that the weights
   do not all vanish however far the state is. */
static void $name(const real *state, real *out)
{
    real point[$width], sums[$outputs] = {0}, mass = 0, top = -INFINITY;
    $project(state, point);
$search    for (long j = 0; j < $count; j++) {
        const real squared = $squared;
        real parts[2];
        $kernel(&squared, parts);
        const real rise = parts[1] - top, fall = -fabs$f(rise);
        real fade = fall > $faintest ? exp$f(fall) : 0;
        if (rise > 0) {
            for (int c = 0; c < $outputs; c++) sums[c] *= fade;
            mass *= fade;
            top = parts[1];
            fade = 1;
        }
        const real weight = parts[0] * fade;
        for (int c = 0; c < $outputs; c++) sums[c] += weight * $table[$centre * $outputs + c];
        mass += weight;
    }
    for (int c = 0; c < $outputs; c++) out[c] = sums[c] / mass;
$polynomial}
