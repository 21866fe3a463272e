//! The names of the transports and their services.

/// How frames are carried. Two ends can talk if their services are equal, whatever their drivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    Rc,
    Dc,
    Ud,
}

/// One of the five transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    RcMlx5,
    DcMlx5,
    UdMlx5,
    RcVerbs,
    UdVerbs,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::RcMlx5, Self::DcMlx5, Self::UdMlx5, Self::RcVerbs, Self::UdVerbs];

    /// As users type it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::RcMlx5 => "rc_mlx5",
            Self::DcMlx5 => "dc_mlx5",
            Self::UdMlx5 => "ud_mlx5",
            Self::RcVerbs => "rc_verbs",
            Self::UdVerbs => "ud_verbs",
        }
    }

    pub const fn service(self) -> Service {
        match self {
            Self::RcMlx5 | Self::RcVerbs => Service::Rc,
            Self::DcMlx5 => Service::Dc,
            Self::UdMlx5 | Self::UdVerbs => Service::Ud,
        }
    }

    /// Whether it drives an mlx5 card directly.
    pub const fn is_mlx5(self) -> bool {
        matches!(self, Self::RcMlx5 | Self::DcMlx5 | Self::UdMlx5)
    }
}
