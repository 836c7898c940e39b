int ${p}_update_applied(${p}_memory *memory, const $number *reading, const $number *applied,
                        $number *action, $number *margin)
{
    real in[${P}_STATES + $remembered + ${P}_ACTIONS], out[${P}_ACTIONS + $remembered];
    for (int k = 0; k < ${P}_STATES; k++)
        if (!isfinite(in[k] = reading[k])) return ${P}_NOT_FINITE;
    for (int k = 0; k < $remembered; k++) in[${P}_STATES + k] = memory->values[k];
    for (int j = 0; j < ${P}_ACTIONS; j++)
        if (!isfinite(in[${P}_STATES + $remembered + j] = applied ? applied[j] : 0))
            return ${P}_NOT_FINITE;
    (applied ? $told : $own)(in, out);
    for (int j = 0; j < ${P}_ACTIONS; j++) action[j] = ($number)out[j];
    for (int k = 0; k < $remembered; k++) memory->values[k] = out[${P}_ACTIONS + k];
    if (margin) *margin = INFINITY;
    return ${P}_OK;
}
