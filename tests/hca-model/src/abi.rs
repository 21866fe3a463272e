//! Layouts and constants from the system's headers, and their conversion from and to bytes.
#![allow(unsafe_code)]

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}
pub use generated::*;

/// A C struct that crosses the kernel's or the card's boundary.
///
/// # Safety
/// Every bit pattern must be a valid value, and the struct must have no implicit padding.
pub unsafe trait Plain: Sized {
    /// Missing bytes read as zero, as the kernel reads a request from an older library.
    fn from_prefix(bytes: &[u8]) -> Self {
        let mut value = std::mem::MaybeUninit::<Self>::zeroed();
        // SAFETY: the copy stays within both buffers, and any bytes make a valid value.
        unsafe {
            value.as_mut_ptr().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len().min(size_of::<Self>()));
            value.assume_init()
        }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: without padding, every byte is initialised.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}

macro_rules! plain {
    ($($name:ty)*) => {$(
        // SAFETY: these hold only integers, and their headers spell out all padding.
        unsafe impl Plain for $name {}
    )*};
}

plain! {
    u32 u64 uffd_msg mlx5_ib_create_qp__bindgen_ty_1
    ib_uverbs_cmd_hdr ib_uverbs_ex_cmd_hdr ib_uverbs_async_event_desc ib_uverbs_comp_event_desc
    ib_uverbs_get_context ib_uverbs_get_context_resp mlx5_ib_alloc_ucontext_req_v2 mlx5_ib_alloc_ucontext_resp
    ib_uverbs_query_device_resp ib_uverbs_ex_query_device_resp mlx5_ib_query_device_resp
    ib_uverbs_query_port ib_uverbs_query_port_resp
    ib_uverbs_alloc_pd_resp mlx5_ib_alloc_pd_resp ib_uverbs_dealloc_pd
    ib_uverbs_reg_mr ib_uverbs_reg_mr_resp ib_uverbs_dereg_mr
    ib_uverbs_create_ah ib_uverbs_create_ah_resp mlx5_ib_create_ah_resp ib_uverbs_destroy_ah
    ib_uverbs_ex_create_cq ib_uverbs_ex_create_cq_resp mlx5_ib_create_cq mlx5_ib_create_cq_resp
    ib_uverbs_destroy_cq ib_uverbs_destroy_cq_resp
    ib_uverbs_create_srq ib_uverbs_create_srq_resp mlx5_ib_create_srq mlx5_ib_create_srq_resp
    ib_uverbs_modify_srq ib_uverbs_query_srq ib_uverbs_query_srq_resp ib_uverbs_destroy_srq ib_uverbs_destroy_srq_resp
    ib_uverbs_ex_create_qp ib_uverbs_ex_create_qp_resp mlx5_ib_create_qp mlx5_ib_create_qp_resp
    ib_uverbs_modify_qp ib_uverbs_ex_modify_qp_resp mlx5_ib_modify_qp_resp
    ib_uverbs_query_qp ib_uverbs_query_qp_resp ib_uverbs_destroy_qp ib_uverbs_destroy_qp_resp
    mlx5_wqe_av mlx5_wqe_data_seg mlx5_wqe_raddr_seg mlx5_wqe_srq_next_seg
    ib_uverbs_ioctl_hdr ib_uverbs_attr ib_uverbs_attr__bindgen_ty_2 ib_uverbs_sge
    ib_uverbs_create_xsrq mlx5_wqe_tm_seg ibv_tmh ibv_rvh
}
