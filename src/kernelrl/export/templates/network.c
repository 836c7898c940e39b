/* Add a network's outputs: a linear readout of the point and of two layers of smooth ramps. */
static void $name(const real *point, real *out)
{
    real hidden[$units], features[$width + $units];
    for (int k = 0; k < $width; k++) features[k] = point[k];
    for (int j = 0; j < $units; j++) {
        real a = $first[j];
        for (int k = 0; k < $width; k++) a += point[k] * $first[(1 + k) * $units + j];
        hidden[j] = a * (1 + a / sqrt$f(a * a + 4)) / 2;
    }
    for (int j = 0; j < $units; j++) {
        real a = $second[j];
        for (int k = 0; k < $units; k++) a += hidden[k] * $second[(1 + k) * $units + j];
        features[$width + j] = a * (1 + a / sqrt$f(a * a + 4)) / 2;
    }
    for (int c = 0; c < $outputs; c++) {
        out[c] += $readout[c];
        for (int k = 0; k < $width + $units; k++)
            out[c] += features[k] * $readout[(1 + k) * $outputs + c];
    }
}
