/* Find the models nearest to a state. */
static void $name(const real *state, real *squared, long *found)
{
    real point[$width];
    $project(state, point);
    $nearest(point, squared, found);
}
