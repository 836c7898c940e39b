/* A $kind exported by kernelrl $version. Export it again instead of editing it.

   With -Os or -O2 it is at most $bytes bytes of code and constants. It needs only math.h (-lm).
   It uses no heap and no global state, so any thread or interrupt may call it. */
#ifndef ${P}_EXPORTED_H
#define ${P}_EXPORTED_H

#ifdef __cplusplus
extern "C" {
#endif

/* The places in a state and in an action, and their lengths. Units are those of the $kind. */
enum {
$states
    ${P}_STATES
};
enum {
$actions
    ${P}_ACTIONS
};
$definitions
enum {
    ${P}_OK = 0,
    /* No action is sure to keep the constraints. The one written violates them least. */
    ${P}_INFEASIBLE = 1,
    /* An input is $invalid. Nothing was written. */
    ${P}_NOT_FINITE = 2,
    /* The rules forbid every action in this state. Nothing was written. */
    ${P}_ALL_FORBIDDEN = 3$statuses
};
$act$declarations
/* What it remembers of one plant. Start it once, and then update it with each reading, which
   writes the action and returns a status. */
typedef struct {
    $real values[$remembered];
} ${p}_memory;
void ${p}_start(${p}_memory *memory);
int ${p}_update(${p}_memory *memory, const $number *reading, $number *action);
$with_memory
/* Return how many test vectors give another answer than Python did. It is compiled only under
   -D${P}_SELF_TEST, or under -D${P}_SELF_TEST_MAIN, which adds a main() that runs it. */
int ${p}_self_test(void);

#ifdef __cplusplus
}
#endif

#endif
