    for (int k = 0; k < $width; k++)
        for (int c = 0; c < $outputs; c++) out[c] += point[k] * $slopes[k * $outputs + c];
