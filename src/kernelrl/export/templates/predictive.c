int ${p}_update_applied(${p}_memory *memory, const $number *reading, const $number *applied,
    $number *action, $number *margin)
{
    workspace work;
    workspace *const w = &work;
    unsigned char *const bytes = (unsigned char *)w;
    for (unsigned long i = 0; i < sizeof work; i++) bytes[i] = 0;
    for (int i = 0; i < $remembered; i++) w->memory[i] = memory->values[i];
    for (int i = 0; i < ${P}_STATES; i++) w->reading[i] = reading[i];
    for (int j = 0; j < ${P}_ACTIONS; j++) w->applied[j] = applied ? applied[j] : NAN;
    const int status = (int)$update;
    if (status == ${P}_NOT_FINITE) return status;
    for (int i = 0; i < $remembered; i++) memory->values[i] = w->memory[i];
    for (int j = 0; j < ${P}_ACTIONS; j++) {
        const real u = w->answer[j];
        action[j] = ($number)(u < $low[j] ? $low[j] : u > $high[j] ? $high[j] : u);
    }
    if (margin) *margin = ($number)w->answer[${P}_ACTIONS];
    return status;
}

void ${p}_estimate(const ${p}_memory *memory, $number *estimate)
{
    for (int i = 0; i < ${P}_ESTIMATES; i++) estimate[i] = ($number)memory->values[$places[i]];
}
