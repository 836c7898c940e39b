/* Map a state to the point at which distances are measured. An angle lies on a circle. */
static void $name(const real *state, real *point)
{
    real x[$inputs];
    for (int k = 0; k < $states; k++) x[k] = $bounded(state[k], $farthest_state);$angles
    for (int j = 0; j < $width; j++) {
        real sum = 0;
        for (int k = 0; k < $inputs; k++) sum += (x[k] - $offset[k]) * $matrix[k * $width + j];
        point[j] = $bounded(sum, $farthest_point);
    }
}
