void ${p}_start(${p}_memory *memory)
{
$start
}

int ${p}_update(${p}_memory *memory, const $number *reading, $number *action)
{
$update
}
