/* Open MPI's op.h includes a header of this name, which Debian does not install. It needs only this of it. */
#define OMPI_INT_2_FINT(number) (number)
