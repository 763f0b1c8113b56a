//! The layers for which CMSIS-NN's instruction counts are known, as Retinula models.

use retinula::data::{Images, Input, ValueRange};
use retinula::export::{Options, export_with};
use retinula::recipe::Recipe;
use retinula::rtn::Rtn;
use retinula::verify::{self, Board, Target};
use retinula::{Result, Shape, train};

pub struct Case {
    pub name: &'static str,
    input: Shape,
    keys: &'static str,
    /// CMSIS-NN 7.0.0 under QEMU 7.2 on Cortex-M0, M4 and M55: the best of its gcc and clang builds.
    pub cmsis_nn: [u64; 3],
    /// The map that CMSIS-NN holds in RAM before it pools.
    pub unpooled_bytes: Option<usize>,
}

const DENSE: &str = "kind = 'rbm'\nepochs = 1";
const CONV: &str =
    "kind = 'patch-rbm'\nepochs = 1\npatches = 1000\ncontrast = false\nactivation = 'relu'";

#[rustfmt::skip]
pub const CASES: [Case; 5] = [
    Case { name: "Dense 784 → 256", input: Shape::new(28, 28, 1), keys: "hidden = 256", cmsis_nn: [1_230_847, 356_997, 34_177], unpooled_bytes: None },
    Case { name: "Dense 3072 → 64", input: Shape::new(32, 32, 3), keys: "hidden = 64", cmsis_nn: [1_192_324, 341_029, 31_521], unpooled_bytes: None },
    Case { name: "28×28×1, 24 filters of 7×7, pool", input: Shape::new(28, 28, 1), keys: "filters = 24\nsize = 7\npool = 3", cmsis_nn: [5_015_579, 1_496_997, 363_045], unpooled_bytes: Some(11_616) },
    Case { name: "32×32×3, 64 filters of 6×6, pool", input: Shape::new(32, 32, 3), keys: "filters = 64\nsize = 6\npool = 3", cmsis_nn: [36_853_399, 9_615_332, 1_792_092], unpooled_bytes: Some(46_656) },
    Case { name: "7×7×24, 64 filters of 3×3", input: Shape::new(7, 7, 24), keys: "filters = 64\nsize = 3\npool = 1", cmsis_nn: [2_401_707, 514_941, 93_443], unpooled_bytes: None },
];

/// The mean instructions an image, through the kernel's public interface.
pub fn instructions(rtn: &Rtn, images: &Images, board: &'static Board) -> Result<u64> {
    let report = verify::verify(rtn, images, Target::Emulated { board, image: None }, None)?;
    assert_eq!(report.first_mismatch, None);
    Ok(report.instructions.expect("an emulator counts instructions"))
}

impl Case {
    /// The layer as `export --target` gives it for a board, and dense random input for it.
    pub fn model(&self, board: &Board) -> Result<(Rtn, Images)> {
        use rand::{RngExt, SeedableRng};
        let mut stream = rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(0);
        let bytes =
            ndarray::Array2::from_shape_simple_fn((8, self.input.values()), || stream.random());
        let images = Images { shape: self.input, bytes };

        let kind = if self.keys.starts_with("hidden") { DENSE } else { CONV };
        let recipe = Recipe::parse(&format!("[[layer]]\n{kind}\n{}", self.keys), self.name)?;
        let input = Input { shape: self.input, range: ValueRange::BYTE, pad: false };
        let model = train::train(&images, input, &recipe, train::Options::default())?;
        let options = Options { target: Some(board.core), ..Options::default() };
        Ok((export_with(&model.network()?, &options)?, images))
    }
}
