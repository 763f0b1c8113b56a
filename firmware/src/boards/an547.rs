//! Arm's MPS3 with the AN547 image (Cortex-M55).

pub type Chip = super::mps::Mps<0x4930_3000, 0x4930_2018, 25_000_000, 2560>;
