static int filtered(const real *x, const real *nominal, $number *action, $number *margin)
{
    real out[$outputs] = {0};
    $correct;
    for (int j = 0; j < ${P}_ACTIONS; j++) {
        const real u = out[j] < $low[j] ? $low[j] : out[j] > $high[j] ? $high[j] : out[j];
        action[j] = ($number)u;
    }
    if (margin) *margin = ($number)out[${P}_ACTIONS];
    return out[${P}_ACTIONS + 1] >= 0 ? ${P}_OK : ${P}_INFEASIBLE;
}

static void law(const real *x, real *blended)
{
    $blend;
}

static int finite_copy(const $number *source, real *target, int count)
{
    for (int k = 0; k < count; k++) {
        if (!isfinite(source[k])) return 0;
        target[k] = source[k];
    }
    return 1;
}

int ${p}_filter(const $number *state, const $number *nominal, $number *action, $number *margin)
{
    real x[${P}_STATES], u[${P}_ACTIONS];
    if (!finite_copy(state, x, ${P}_STATES) || !finite_copy(nominal, u, ${P}_ACTIONS))
        return ${P}_NOT_FINITE;
    return filtered(x, u, action, margin);
}

int ${p}_step(const $number *state, $number *action, $number *margin)
{
    real x[${P}_STATES], blended[$blended];
    if (!finite_copy(state, x, ${P}_STATES)) return ${P}_NOT_FINITE;
    law(x, blended);
    return filtered(x, blended, action, margin);
}

int ${p}_act(const $number *state, $number *action)
{
    return ${p}_step(state, action, 0);
}
