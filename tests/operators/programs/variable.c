/* A library with a buffer among its variables. */
_Alignas(1 << 16) char buffer[1 << 20];
