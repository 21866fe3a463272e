//! The C types and constants that rustmx uses, written by hand so that a build needs no headers.
//!
//! A test has the C compiler check each size, offset and value against rdma-core's headers.

#![allow(non_camel_case_types)]

/// Declares C structs. `..` marks one of which only the start is declared, `as` gives a field's
/// path in C where that differs, and a name with a leading `_` stands for bytes that we never touch.
macro_rules! c_structs {
    ($(
        $(#[$doc:meta])*
        struct $name:ident { $($field:ident $(as $path:literal)?: $type:ty,)* $(.. $rest:ident)? }
    )*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                #[inline]
                #[allow(unsafe_code)]
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers and optional functions, for which zero is valid.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(super) fn layout_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                let relation = if stringify!($($rest)?).is_empty() { "==" } else { ">=" };
                claims.push(format!("sizeof({name}) {relation} {}", size_of::<$name>()));
                $(
                    let path = [$($path,)? stringify!($field)][0];
                    if !path.starts_with('_') {
                        claims.push(format!("offsetof({name}, {path}) == {}", std::mem::offset_of!($name, $field)));
                        claims.push(format!("sizeof((({name} *)0)->{path}) == {}", size_of::<$type>()));
                    }
                )*
            )*
            claims
        }
    };
}

macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) fn value_claims() -> Vec<String> {
            vec![$($(format!("(unsigned){} == {}u", stringify!($name), $name),)*)*]
        }
    };
}

mod mlx5;
mod verbs;

pub use mlx5::*;
pub use verbs::*;

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    /// Returns the compiler's complaints.
    fn compile(claims: &[String]) -> String {
        let mut source = String::from("#include <stddef.h>\n#include <infiniband/mlx5dv.h>\n");
        source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
        let mut compiler = Command::new("cc")
            .args(["-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-xc", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("this test needs a C compiler");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        assert_eq!(output.status.success(), output.stderr.is_empty());
        String::from_utf8_lossy(&output.stderr).into_owned()
    }

    #[test]
    fn the_c_compiler_agrees_with_every_layout_and_constant() {
        use super::{mlx5, verbs};
        let claims = [verbs::layout_claims(), verbs::value_claims(), mlx5::layout_claims(), mlx5::value_claims()];
        let distance = |name: &str, pointers: usize| {
            let offset = |field| format!("offsetof(struct verbs_context, {field})");
            format!("{} - {} == {pointers} * sizeof(void *)", offset("context"), offset(name))
        };
        let distances = vec![
            format!("offsetof(struct ibv_context, abi_compat) == {}", verbs::ABI_COMPAT_OFFSET),
            distance("sz", 1),
            distance(verbs::CREATE_SRQ_EX.name, verbs::CREATE_SRQ_EX.distance),
            distance(verbs::QUERY_DEVICE_EX.name, verbs::QUERY_DEVICE_EX.distance),
            distance(verbs::ADVISE_MR.name, verbs::ADVISE_MR.distance),
        ];
        let complaints = compile(&[claims.concat(), distances].concat());
        assert!(complaints.is_empty(), "libibverbs-dev is missing, or disagrees:\n{complaints}");
    }

    #[test]
    fn the_c_compiler_rejects_a_wrong_claim() {
        assert!(compile(&["sizeof(struct mlx5_wqe_ctrl_seg) == 20".into()]).contains("== 20"));
    }
}
