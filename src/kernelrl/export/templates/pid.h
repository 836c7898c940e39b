
/* The same, told what the plant really got last time, so that a transfer from manual is bumpless.
   `applied` and `margin` may be null. It has no constraints, so the margin is infinite. */
int ${p}_update_applied(${p}_memory *memory, const $number *reading, const $number *applied,
                        $number *action, $number *margin);
