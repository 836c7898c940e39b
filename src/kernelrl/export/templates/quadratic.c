    for (int i = 0, pair = 0; i < $width; i++)
        for (int k = 0; k <= i; k++, pair++)
            for (int c = 0; c < $outputs; c++)
                out[c] += point[i] * point[k] * $weights[pair * $outputs + c];
