/* The action at the first step of an episode. Later steps need ${p}_update. */
int ${p}_act(const $number *state, $number *action)
{
    ${p}_memory memory;
    ${p}_start(&memory);
    return ${p}_update(&memory, state, action);
}
