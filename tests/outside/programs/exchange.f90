! Fortran's handles, statuses and types through the point-to-point layer. Prints "No Errors" if all is well.
program exchange
  use mpi_f08
  implicit none
  ! One length for each of the inline, eager and rendezvous paths.
  integer, parameter :: lengths(3) = [1, 500, 300000]
  integer :: rank, ranks, left, right, i, total

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  left = modulo(rank - 1, ranks)
  right = modulo(rank + 1, ranks)
  do i = 1, size(lengths)
    call ring(lengths(i))
    call matrix_row(lengths(i))
  end do
  call matched_probe()
  call MPI_Allreduce(rank + 1, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
  call require(total == ranks * (ranks + 1) / 2, 'the sum')
  call MPI_Finalize()
  if (rank == 0) print '(a)', 'No Errors'

contains

  subroutine require(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (holds) return
    print '(a, i0, 3a)', 'rank ', rank, ': ', what, ' is wrong'
    call MPI_Abort(MPI_COMM_WORLD, 1)
  end subroutine

  function series(owner, length)
    integer, intent(in) :: owner, length
    integer :: series(length), k
    series = [(owner + ranks * k, k = 1, length)]
  end function

  subroutine ring(length)
    integer, intent(in) :: length
    double precision, allocatable, asynchronous :: sent(:), received(:)
    type(MPI_Request) :: requests(2)
    type(MPI_Status) :: statuses(2)
    integer :: count
    allocate (sent(length), received(length + 1))
    sent = series(rank, length)
    received = -1
    call MPI_Irecv(received, length + 1, MPI_DOUBLE_PRECISION, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, requests(1))
    call MPI_Issend(sent, length, MPI_DOUBLE_PRECISION, right, length, MPI_COMM_WORLD, requests(2))
    call MPI_Waitall(2, requests, statuses)
    call MPI_Get_count(statuses(1), MPI_DOUBLE_PRECISION, count)
    call require(statuses(1)%MPI_SOURCE == left .and. statuses(1)%MPI_TAG == length .and. count == length, 'a status')
    call require(all(nint(received) == [series(left, length), -1]), 'a ring message')
  end subroutine

  ! Fortran stores columns together, so a row is strided.
  subroutine matrix_row(length)
    integer, intent(in) :: length
    integer, allocatable :: matrix(:, :)
    type(MPI_Datatype) :: row
    allocate (matrix(3, length))
    matrix(1, :) = series(rank, length)
    matrix(2:3, :) = -1
    call MPI_Type_vector(length, 1, 3, MPI_INTEGER, row)
    call MPI_Type_commit(row)
    call MPI_Sendrecv(matrix(1, 1), 1, row, right, 0, matrix(3, 1), 1, row, left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    call MPI_Type_free(row)
    call require(all(matrix(3, :) == series(left, length)) .and. all(matrix(2, :) == -1), 'a row')
  end subroutine

  subroutine matched_probe()
    character(5), asynchronous :: sent
    character(5) :: received
    type(MPI_Request) :: request
    type(MPI_Message) :: message
    sent = 'hello'
    call MPI_Isend(sent, len(sent), MPI_CHARACTER, right, 1, MPI_COMM_WORLD, request)
    call MPI_Mprobe(left, 1, MPI_COMM_WORLD, message, MPI_STATUS_IGNORE)
    call MPI_Mrecv(received, len(received), MPI_CHARACTER, message, MPI_STATUS_IGNORE)
    call MPI_Wait(request, MPI_STATUS_IGNORE)
    call require(received == sent .and. message == MPI_MESSAGE_NULL, 'a probed message')
  end subroutine
end program
