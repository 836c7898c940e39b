
/* The same, where `applied` is what the plant really got in the last sample, before any delay: under
   manual control, say, or before the first call. `applied` and `margin` may be null. The margin is
   how near a constraint the plant may come, in that constraint's units. */
int ${p}_update_applied(${p}_memory *memory, const $number *reading, const $number *applied,
    $number *action, $number *margin);

/* Write the observer's states and unknowns. */
void ${p}_estimate(const ${p}_memory *memory, $number *estimate);
