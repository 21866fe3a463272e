//! The C header is committed, so that users build without cbindgen. `UPDATE_EXPECT=1 cargo test` rewrites it.

#[test]
fn the_header_matches_the_rust_side() {
    let folder = env!("CARGO_MANIFEST_DIR");
    let config = cbindgen::Config::from_file(format!("{folder}/cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(format!("{folder}/src/lib.rs")).generate();
    let mut header = Vec::new();
    bindings.unwrap().write(&mut header);
    expect_test::expect_file!["../c/rustmx.h"].assert_eq(&String::from_utf8(header).unwrap());
}
