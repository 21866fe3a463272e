//! The manual's table of settings is generated. `UPDATE_EXPECT=1 cargo test -p rustmx-settings --test manual` rewrites it.

use rustmx_settings::SETTINGS;

#[test]
fn the_manual_lists_every_setting() {
    const HEAD: &str = "| Setting | Default | Meaning |\n|---|---|---|\n";
    let manual = expect_test::expect_file!["../../../docs/settings.md"];
    let text = manual.data();
    let (before, rest) = text.split_once(HEAD).expect("the table's head");
    let (_, after) = rest.split_once("\n\n").expect("a blank line after the table");
    let rows = SETTINGS.iter().map(|setting| {
        format!("| `mtl_rustmx_{}` | `{}` | {} |\n", setting.name, setting.default, setting.help.replace('|', "\\|"))
    });
    manual.assert_eq(&format!("{before}{HEAD}{}\n{after}", rows.collect::<String>()));
}
