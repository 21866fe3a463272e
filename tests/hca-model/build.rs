//! Generates the card's layouts and constants from rdma-core's and the kernel's headers.

fn main() {
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindgen::builder()
        .header("src/abi.h")
        .allowlist_type("ib_uverbs_.*|mlx5_.*|ibv_(qp_attr_mask|qp_state|qp_type|event_type|access_flags|port_state)")
        .allowlist_type("ibv_(srq_attr_mask|srq_type|device_cap_flags|atomic_cap|odp_.*|tm_cap_flags|tmh.*|rvh)")
        .allowlist_type("uverbs_.*|uffd.*")
        .allowlist_var("MLX5_.*|IB_USER_VERBS_.*|IBV_LINK_LAYER_.*|MODEL_.*|UFFD_EVENT_.*|UFFD_FEATURE_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .expect("the card model needs libclang and rdma-core's headers (Debian: libclang-dev, libibverbs-dev)")
        .write_to_file(out.join("abi.rs"))
        .expect("OUT_DIR is writable");
}
