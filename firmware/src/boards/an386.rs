//! Arm's MPS2 with the AN386 image (Cortex-M4).

pub type Chip = super::mps::Mps<0x4000_4000, 0x4002_8018, 25_000_000, 3200>;
