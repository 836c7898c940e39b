/* Run a program on $lanes columns of inputs. With `repeat`, its outputs become its inputs until
   the last is not zero. A column that equals the first is not worked out again. */
static void $name(void (*program)(const real *, real *), int inputs, int outputs, int repeat,
                  const real *source, real *target)
{
    real in[$rows] = {0}, out[$rows] = {0}, first[$rows] = {0};
    for (int lane = 0; lane < $lanes; lane++) {
        int same = lane > 0;
        for (int i = 0; i < inputs; i++) {
            in[i] = source[i * $lanes + lane];
            if (lane == 0) first[i] = in[i];
            if (in[i] != first[i]) same = 0;
        }
        if (!same && !repeat) program(in, out);
        while (!same && repeat && in[outputs - 1] == 0) {
            program(in, out);
            for (int i = 0; i < outputs; i++) in[i] = out[i];
        }
        for (int i = 0; i < outputs; i++)
            target[i * $lanes + lane] = same ? target[i * $lanes] : repeat ? in[i] : out[i];
    }
}
