    real distances[$count];
    long found[$count];
    $nearest(point, distances, found);
