static int $name(const real *x, $number *action)
{
    real nominal[${P}_ACTIONS] = {0}, out[${P}_ACTIONS + $figures] = {0};
    $law(x, nominal);
    $correct;
    for (int j = 0; j < ${P}_ACTIONS; j++) action[j] = ($number)out[j];
    return out[${P}_ACTIONS + 1] >= 0 ? ${P}_OK : ${P}_INFEASIBLE;
}
