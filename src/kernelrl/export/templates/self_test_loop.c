static const $number test_states[$vectors * ${P}_STATES] = $test_states;
static const $number test_actions[$vectors * ${P}_ACTIONS] = $test_actions;
static const int test_statuses[$vectors] = $test_statuses;
static const $number test_tolerances[${P}_ACTIONS] = $test_tolerances;

/* Replay a run. Its last reading but one has a gap, and its last is invalid. */
int ${p}_self_test(void)
{
    int failures = 0;
    ${p}_memory memory;
    ${p}_start(&memory);
    for (int i = 0; i < $vectors; i++) {
        $number reading[${P}_STATES], action[${P}_ACTIONS] = {0};
        const $number *applied = i ? test_actions + (i - 1) * ${P}_ACTIONS : 0;
        for (int k = 0; k < ${P}_STATES; k++) reading[k] = test_states[i * ${P}_STATES + k];
        if (i >= $vectors - 2) reading[0] = i == $vectors - 2 ? NAN : INFINITY;
        int right = ${p}_update_applied(&memory, reading, applied, action, 0) == test_statuses[i];
        for (int j = 0; j < ${P}_ACTIONS; j++) {
            const $number miss = action[j] - test_actions[i * ${P}_ACTIONS + j];
            right = right && -test_tolerances[j] <= miss && miss <= test_tolerances[j];
        }
        failures += !right;
    }
    return failures;
}
