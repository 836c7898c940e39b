static const $number test_states[$vectors * ${P}_STATES] = $test_states;
static const $number test_actions[$vectors * ${P}_ACTIONS] = $test_actions;
static const int test_statuses[$vectors] = $test_statuses;
static const $number test_tolerances[${P}_ACTIONS] = $test_tolerances;

/* The last state but one gets a NaN, and the last an infinity. */
int ${p}_self_test(void)
{
    int failures = 0;
$start    for (int i = 0; i < $vectors; i++) {
        $number state[${P}_STATES], action[${P}_ACTIONS] = {0};
        for (int k = 0; k < ${P}_STATES; k++) state[k] = test_states[i * ${P}_STATES + k];
        if (i == $vectors - 2) state[0] = NAN;
        if (i == $vectors - 1) state[${P}_STATES - 1] = INFINITY;
        int right = $call == test_statuses[i];
        for (int j = 0; j < ${P}_ACTIONS; j++) {
            const $number miss = action[j] - test_actions[i * ${P}_ACTIONS + j];
            right = right && -test_tolerances[j] <= miss && miss <= test_tolerances[j];
        }
        failures += !right;
    }
    return failures;
}
