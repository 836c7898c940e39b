
/* Write the action for a state, and return one of the statuses above. */
int ${p}_act(const $number *state, $number *action);
