/* Run a program on the first columns of a table, whose outputs may overwrite its inputs. */
static void $name(void (*program)(const real *, real *), int outputs, const real *source,
                  real *target, long columns)
{
    real in[$inputs], out[$outputs];
    for (long c = 0; c < columns; c++) {
        for (int i = 0; i < $inputs; i++) in[i] = source[i * $stride + c];
        program(in, out);
        for (int i = 0; i < outputs; i++) target[i * $stride + c] = out[i];
    }
}
