//! Every call that differs between operating systems.

cfg_select! {
    target_os = "linux" => {
        mod linux;
        pub(super) use linux::*;
    }
    _ => {
        mod portable;
        pub(super) use portable::*;
    }
}

cfg_select! {
    unix => {
        mod unix;
        pub(super) use unix::*;
    }
    windows => {
        mod windows;
        pub(super) use windows::*;
    }
}
