
/* Update it once in each sample, and hold each action this long. All numbers are in the units of
   the system's file, and times in its unit of time. */
#define ${P}_SAMPLE_TIME $sample_time
/* The model stands in for a reading that is NaN for this many samples. */
#define ${P}_BRIDGE_SAMPLES $bridge
/* One call takes at most this much stack, beside what math.h's functions need. */
#define ${P}_STACK_BYTES $stack
/* It takes at most this many arithmetic operations on reals, counting a call of math.h as one.
   The bound lets every loop run out; a usual call takes about ${usual}. */
#define ${P}_MOST_OPERATIONS $operations

/* The places in an estimate. */
enum {
$estimates
    ${P}_ESTIMATES
};

/* Ranges:
$ranges */
