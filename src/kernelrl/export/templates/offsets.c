int ${p}_update_applied(${p}_memory *memory, const $number *reading, const $number *applied,
    $number *action, $number *margin)
{
    enum { X = 1, U = X + ${P}_STATES, SHIFT = U + ${P}_ACTIONS + ${P}_STATES };
    real in[$remembered + 2 * ${P}_STATES], seen[$remembered + ${P}_STATES + 1];
    real blended[${P}_ACTIONS + 3];
    const real *const x = seen + $remembered;
    for (int i = 0; i < $remembered; i++) in[i] = memory->values[i];
    if (applied && !finite_copy(applied, in + U, ${P}_ACTIONS)) return ${P}_NOT_FINITE;
    for (int k = 0; k < ${P}_STATES; k++) {
        const int present = !isnan(reading[k]);
        if (present ? !isfinite(reading[k]) : in[0] < 0) return ${P}_NOT_FINITE;
        in[$remembered + k] = present ? reading[k] : 0;
        in[$remembered + ${P}_STATES + k] = present;
    }
    $observe(in, seen);
    law(x, blended);
    for (int j = 0; j < ${P}_ACTIONS; j++) {
        const real u = blended[j] + seen[SHIFT + j];
        blended[j] = u < $low[j] ? $low[j] : u > $high[j] ? $high[j] : u;
    }
    const int status = filtered(seen + X, blended, action, margin);
    for (int i = 0; i < $remembered; i++) memory->values[i] = seen[i];
    for (int j = 0; j < ${P}_ACTIONS; j++) memory->values[U + j] = action[j];
    static const int conditions[] = {$conditions};
    const int condition = conditions[(int)x[${P}_STATES]];
    return status == ${P}_OK || condition == ${P}_LOST ? condition : status;
}

void ${p}_estimate(const ${p}_memory *memory, $number *estimate)
{
    for (int k = 0; k < ${P}_ESTIMATES; k++) estimate[k] = ($number)memory->values[1 + k];
}
