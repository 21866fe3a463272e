#include <infiniband/mlx5dv.h>
#include <infiniband/tm_types.h>
#include <infiniband/verbs.h>
#include <linux/userfaultfd.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stddef.h>
#include <sys/ioctl.h>

/* bindgen misplaces the fields of this packed struct, so the C compiler gives their offsets. */
enum {
    MODEL_CTRL_OPCODE = offsetof(struct mlx5_wqe_ctrl_seg, opmod_idx_opcode),
    MODEL_CTRL_QPN = offsetof(struct mlx5_wqe_ctrl_seg, qpn_ds),
    MODEL_CTRL_FLAGS = offsetof(struct mlx5_wqe_ctrl_seg, fm_ce_se),
    MODEL_CTRL_IMMEDIATE = offsetof(struct mlx5_wqe_ctrl_seg, imm),
    MODEL_CTRL_SIZE = sizeof(struct mlx5_wqe_ctrl_seg),
};

/* bindgen does not expand function-like macros. */
static const unsigned long MODEL_VERBS_IOCTL = RDMA_VERBS_IOCTL;
static const unsigned long MODEL_UFFD_API = UFFD_API;
static const unsigned long MODEL_UFFDIO_API = UFFDIO_API;
static const unsigned long MODEL_UFFDIO_REGISTER = UFFDIO_REGISTER;
static const unsigned long MODEL_UFFDIO_UNREGISTER = UFFDIO_UNREGISTER;
static const unsigned long MODEL_UFFDIO_MODE_WP = UFFDIO_REGISTER_MODE_WP;
