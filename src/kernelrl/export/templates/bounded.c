static real $name(real x, real most)
{
    return x < -most ? -most : x > most ? most : x;
}
