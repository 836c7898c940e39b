
/* The same, with the filter's margin: how near a constraint the system may come, in that
   constraint's units. `margin` may be null. */
int ${p}_step(const $number *state, $number *action, $number *margin);

/* The safety filter alone: write the safe action that is nearest to your own. */
int ${p}_filter(const $number *state, const $number *nominal, $number *action, $number *margin);
