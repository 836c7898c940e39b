
int ${p}_act(const $number *state, $number *action)
{
    ${p}_memory memory;
    for (int i = 0; i < ${P}_STATES; i++)
        if (!isfinite(state[i])) return ${P}_NOT_FINITE;
    ${p}_start(&memory);
    memory.values[$effort] = $alone;
    return ${p}_update(&memory, state, action);
}
