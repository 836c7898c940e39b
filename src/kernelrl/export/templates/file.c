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
$self_test#endif

#ifdef ${P}_SELF_TEST_MAIN
#include <stdio.h>

int main(void)
{
    const int failures = ${p}_self_test();
    printf("%d of $vectors test vectors failed\n", failures);
    return failures != 0;
}
#endif
