int ${p}_act(const $number *state, $number *action)
{
    real scores[$scores];
    for (int k = 0; k < ${P}_STATES; k++)
        if (!isfinite(state[k])) return ${P}_NOT_FINITE;
$body
    return ${P}_OK;
}
