/* A $kind exported by kernelrl $version. Its header describes the interface. */
#include "$header"

#include <math.h>
#include <stdint.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "Compile this file without -ffast-math, which would remove its checks for NaN."
#endif

typedef $real real;$widths

$body

#if defined(${P}_SELF_TEST) || defined(${P}_SELF_TEST_MAIN)
static const $number test_states[$vectors * ${P}_STATES] = $test_states;
static const $number test_actions[$vectors * ${P}_ACTIONS] = $test_actions;
static const int test_statuses[$vectors] = $test_statuses;
static const $number test_tolerances[${P}_ACTIONS] = $test_tolerances;

int ${p}_self_test(void)
{
    int failures = 0;
    for (int i = 0; i < $vectors; i++) {
        $number state[${P}_STATES], action[${P}_ACTIONS] = {0};
        for (int k = 0; k < ${P}_STATES; k++) state[k] = test_states[i * ${P}_STATES + k];
        if (i == $vectors - 2) state[0] = NAN;
        if (i == $vectors - 1) state[${P}_STATES - 1] = INFINITY;
        int right = ${p}_act(state, action) == test_statuses[i];
        for (int j = 0; j < ${P}_ACTIONS; j++) {
            const $number miss = action[j] - test_actions[i * ${P}_ACTIONS + j];
            right = right && -test_tolerances[j] <= miss && miss <= test_tolerances[j];
        }
        failures += !right;
    }
    return failures;
}
#endif

#ifdef ${P}_SELF_TEST_MAIN
#include <stdio.h>

int main(void)
{
    const int failures = ${p}_self_test();
    printf("%d of $vectors test vectors failed\n", failures);
    return failures != 0;
}
#endif
