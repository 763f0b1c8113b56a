//! An RBM as a distribution, on the host and in the kernel, checked by exact enumeration.

use ndarray::{Array1, Array2, Axis};
use rand::RngExt;
use retinula::Shape;
use retinula::boltzmann::{Annealing, Machine, Start, sample, score};
use retinula::data::Images;
use retinula::export::{export, export_generative};
use retinula::model::Model;
use retinula_kernel::Error;

use crate::support::{Folder, figures, noise, stream, trained};
use crate::training::{states, tensor, vector};

/// Rows and columns of a 3×3 image, with a little noise.
fn bars() -> Images {
    let mut stream = stream(0);
    let bytes = Array2::from_shape_fn((1200, 9), |(image, pixel)| {
        let is_on = if image % 4 == 3 { pixel % 3 == 0 } else { pixel / 3 == image % 4 };
        255 * u8::from(is_on ^ stream.random_bool(0.1))
    });
    Images { shape: Shape::new(3, 3, 1), bytes }
}

fn every_image() -> Images {
    let bytes = Array2::from_shape_fn((512, 9), |(bits, pixel)| 255 * (bits >> pixel & 1) as u8);
    Images { shape: Shape::new(3, 3, 1), bytes }
}

/// `-energy`, from the tensors as `docs/format.md` describes them. `inputs` run from 0 to 1.
fn harmony(model: &Model, inputs: &Array1<f64>, hidden: &Array1<f64>) -> f64 {
    let layer = &model.layers[0];
    let centred = (inputs - vector(layer, "input_mean")) * vector(layer, "input_scale")[0];
    let offsets = hidden - vector(layer, "hidden_centre");
    let (down, own) =
        (offsets.dot(&tensor(layer, "weights")), hidden.dot(&vector(layer, "hidden_bias")));
    if !layer.tensors.has("sigma") {
        return own + down.dot(&centred) + inputs.dot(&vector(layer, "visible_bias"));
    }
    let values = centred / vector(layer, "sigma");
    own + down.dot(&values) - (values - vector(layer, "visible_bias")).pow2().sum() / 2.0
}

fn binary_model() -> Model {
    trained(
        &bars(),
        "[[layer]]\nkind = 'rbm'\nhidden = 5\nepochs = 200\ncentering = true\nsteps = 3",
    )
}

/// The probability of each of [`every_image`].
fn distribution(model: &Model) -> Array1<f64> {
    let weights = states(9).map(|v| states(5).map(|h| harmony(model, &v, &h).exp()).sum());
    let weights = Array1::<f64>::from_iter(weights);
    &weights / weights.sum()
}

#[test]
fn likelihood_and_pseudo_likelihood_of_binary_units_are_the_exact_ones() {
    let model = binary_model();
    let exact = distribution(&model);
    let annealing = Annealing { chains: 200, steps: 300 };
    let scores = score(&model, 0, &every_image(), Some(annealing), 0).unwrap();
    let (partition, pseudo) = (scores.log_partition.unwrap(), scores.pseudo_likelihood.unwrap());
    assert!((1e-4..0.03).contains(&partition.error), "{partition:?}");
    for image in 0..512 {
        let found = -scores.free_energy[image] - partition.value;
        assert!((found - exact[image].ln()).abs() < 4.0 * partition.error + 1e-4);
        let terms =
            (0..9).map(|pixel| (exact[image] / (exact[image] + exact[image ^ 1 << pixel])).ln());
        assert!((pseudo[image] - terms.sum::<f64>()).abs() < 1e-4);
    }
}

#[test]
fn the_standard_error_is_the_spread_over_seeds() {
    let model = binary_model();
    let machine = Machine::of(&model.layers[0], model.input.shape).unwrap();
    let estimates = Vec::from_iter(
        (0..100).map(|seed| machine.log_partition(Annealing { chains: 50, steps: 30 }, seed)),
    );
    let spread = Array1::from_iter(estimates.iter().map(|estimate| estimate.value)).std(1.0);
    let stated = estimates.iter().map(|estimate| estimate.error).sum::<f64>() / 100.0;
    assert!((0.75..1.33).contains(&(stated / spread)), "{stated} against {spread}");
}

#[test]
fn the_density_of_gaussian_units_with_learned_sigma_sums_to_one() {
    let mut images = noise(2000, Shape::new(1, 2, 1), 0);
    images.bytes.indexed_iter_mut().for_each(|((image, pixel), byte)| {
        *byte = 80 + (image % 2) as u8 * 60 + *byte / [16, 6][pixel];
    });
    let keys = "visible = 'gaussian'\nhidden = 2\nlearn_sigma = true\nsigma = 0.6\nepochs = 300\ncentering = true";
    let model = trained(&images, &format!("[[layer]]\nkind = 'rbm'\n{keys}"));
    // The pixels' noise has deviations of 4.6 and 12.3 levels.
    let scale = vector(&model.layers[0], "input_scale")[0];
    let sigma = vector(&model.layers[0], "sigma") / scale * 255.0;
    assert!((sigma[0] - 4.6).abs() < 1.0 && (sigma[1] - 12.3).abs() < 1.5, "{sigma}");

    let bytes = Array2::from_shape_fn((1 << 16, 2), |(image, pixel)| (image >> (8 * pixel)) as u8);
    let grid = Images { shape: images.shape, bytes };
    let scores = score(&model, 0, &grid, Some(Annealing { chains: 400, steps: 2000 }), 0).unwrap();
    let partition = scores.log_partition.unwrap();
    let total = (-&scores.free_energy - partition.value).exp().sum() * (scale / 255.0).powi(2);
    assert!(
        total.ln().abs() < 4.0 * partition.error + 0.01 && partition.error < 0.1,
        "{total}, {partition:?}"
    );
    let inputs = |image: usize| grid.bytes.row(image).mapv(|byte| f64::from(byte) / 255.0);
    let exact =
        |image| -states(2).map(|h| harmony(&model, &inputs(image), &h).exp()).sum::<f64>().ln();
    let gap = |image: usize| scores.free_energy[image] - exact(image);
    assert!(
        [20_000, 30_100, 40_090].into_iter().all(|image| (gap(image) - gap(23_130)).abs() < 1e-2)
    );
}

#[test]
fn samples_have_the_exact_means_and_correlations() {
    let model = binary_model();
    let (images, exact) =
        (every_image().bytes.mapv(|byte| f64::from(byte / 255)), distribution(&model));
    let expected = (&images * &exact.insert_axis(Axis(1))).t().dot(&images);
    for start in [Start::Noise, Start::Data] {
        let drawn = sample(&model, 10_000, start, Some(300), 0).unwrap().rows.mapv(f64::from);
        let mut found = drawn.t().dot(&drawn) / 10_000.0;
        found.diag_mut().assign(&drawn.mean_axis(Axis(0)).unwrap());
        assert!((found - &expected).iter().all(|error| error.abs() < 0.015), "{start:?}");
    }
}

#[test]
fn an_rbm_of_zeros_has_the_pseudo_likelihood_of_coin_tosses() {
    for values in [9, 3000] {
        let images = noise(5, Shape::new(1, values, 1), 0);
        let mut model = trained(&images, "[[layer]]\nkind = 'rbm'\nhidden = 4\nepochs = 0");
        model.layers[0].tensors.0.values_mut().for_each(|tensor| tensor.fill(0.0));
        let scores = score(&model, 0, &images, None, 0).unwrap().pseudo_likelihood.unwrap();
        assert!(scores.iter().all(|score| (score / f64::from(values) + 2f64.ln()).abs() < 1e-6));
    }
}

#[test]
fn a_transposed_start_leaves_a_belief_network_s_distribution_as_it_is() {
    let recipe = "[[layer]]\nkind = 'rbm'\nhidden = 5\nepochs = 200\ncentering = true\n\
                  [[layer]]\nkind = 'rbm'\nstart = 'transposed'\nepochs = 0";
    let model = trained(&bars(), recipe);
    let upper = Machine::of(&model.layers[1], Shape::new(1, 1, 5)).unwrap();
    let hidden = Array2::from_shape_fn((32, 5), |(bits, unit)| (bits >> unit & 1) as f32);
    let prior =
        states(5).map(|h| states(9).map(|v| harmony(&model, &v, &h).exp()).sum::<f64>().ln());
    let gaps = upper.free_energy(&hidden) + Array1::from_iter(prior);
    assert!(gaps.std(0.0) < 1e-4, "{gaps}");

    let one_layer = Model { layers: model.layers[..1].to_vec(), ..model.clone() };
    let [deep, shallow] = [&model, &one_layer]
        .map(|model| sample(model, 10_000, Start::Noise, Some(100), 0).unwrap().rows);
    assert!((deep.t().dot(&deep) - shallow.t().dot(&shallow)).iter().all(|gap| gap.abs() < 250.0));
}

#[test]
fn the_kernel_s_free_energy_and_reconstruction_are_close_to_the_float_ones() {
    let (images, _) = figures(600, 0);
    for keys in [
        "hidden = 61\ncentering = true",
        "hidden = 7\nepochs = 0",
        "visible = 'gaussian'\nhidden = 50\nlearn_sigma = true\nsigma = 0.6",
        "visible = 'gaussian'\nhidden = 130\nstart = 'windows'\nkeep_windows = true\nepochs = 40",
        "hidden = 130\nstart = 'windows'\nkeep_windows = true\nepochs = 40",
    ] {
        let model = trained(&images, &format!("[[layer]]\nkind = 'rbm'\n{keys}"));
        let (machine, network) =
            (Machine::of(&model.layers[0], images.shape).unwrap(), model.network().unwrap());
        let (rtn, plain) = (export_generative(&network).unwrap(), export(&network).unwrap());
        let rows = images.floats(&Vec::from_iter(0..40));
        let expected = machine.free_energy(&machine.values(rows.clone()));
        let inputs = network.forward(rows).dot(&machine.weights) + &machine.visible_bias;
        let means = machine.inputs(if keys.contains("gaussian") {
            inputs
        } else {
            ((-inputs).exp() + 1.0).recip()
        });

        let (mut scratch, mut again) =
            (vec![0; rtn.model().scratch_bytes() + 1], vec![0; images.shape.values()]);
        for (image, pixels) in images.bytes.outer_iter().take(40).enumerate() {
            let pixels = pixels.to_slice().unwrap();
            let output = rtn.model().run(pixels, &mut scratch).unwrap();
            let (hidden, error) = (output.bytes().to_vec(), output.reconstruction_error().unwrap());
            let energy = f64::from(output.free_energy().unwrap()) / 256.0;
            assert!(
                (energy - expected[image]).abs() < 1.0 + 0.003 * expected[image].abs(),
                "{keys}: {energy} against {}",
                expected[image]
            );
            assert_eq!(hidden, plain.trace(pixels).unwrap()[0]);

            rtn.model().reconstruct(0, &hidden, &mut again, &mut scratch[1..]).unwrap();
            let gaps = again
                .iter()
                .zip(means.row(image))
                .map(|(&byte, mean)| (f32::from(byte) - 255.0 * mean.clamp(0.0, 1.0)).abs());
            assert!(gaps.clone().sum::<f32>() < 784.0 && gaps.fold(0.0, f32::max) < 8.0, "{keys}");
            let squares: u64 =
                again.iter().zip(pixels).map(|(a, b)| u64::from(a.abs_diff(*b)).pow(2)).sum();
            assert_eq!(u64::from(error), 256 * squares / 784);
        }
        let hidden = vec![0; machine.hidden_bias.len()];
        assert_eq!(
            plain.model().reconstruct(0, &hidden, &mut again, &mut scratch),
            Err(Error::NotGenerative)
        );
        assert!(matches!(
            rtn.model().reconstruct(0, &hidden[1..], &mut again, &mut scratch),
            Err(Error::ImageSize { .. })
        ));
        assert!(matches!(
            rtn.model().reconstruct(0, &hidden, &mut again, &mut scratch[9..]),
            Err(Error::ScratchSize { .. })
        ));
    }
}

#[test]
fn sample_and_score_write_their_files_or_name_what_they_need() {
    let folder = Folder::with_figures();
    folder.write("dbn.toml", "[[layer]]\nkind = 'rbm'\nhidden = 30\nepochs = 5\n".repeat(2));
    folder.run("train train.npy --recipe dbn.toml -o dbn");
    let sheet = |options: &str| {
        assert_eq!(
            folder.json(&format!("sample dbn -o sheet.png --steps 20 {options}"))["images"],
            60
        );
        folder.read("sheet.png")
    };
    assert!(sheet("--threads 1") == sheet("--threads 3") && sheet("--seed 0") != sheet("--seed 1"));

    let scores = folder.json("score dbn test.npy --layer 2 --likelihood --steps 50 -o scores.npy");
    let rows =
        folder.load("scores.npy").values.to_doubles().into_shape_with_order((300, 4)).unwrap();
    let keys = ["free_energy", "reconstruction_error", "pseudo_likelihood", "log_likelihood"];
    for (key, mean) in keys.into_iter().zip(rows.mean_axis(Axis(0)).unwrap()) {
        assert!((scores[key].as_f64().unwrap() - mean).abs() < 1e-3, "{key}");
    }
    folder.fails("score dbn test.npy --layer 3", &["layer 3", "rbm, rbm"]);

    folder.run("export dbn -o dbn.rtn --generative");
    for model in ["dbn", "dbn.rtn"] {
        folder.run(&format!(
            "features {model} test.npy -o f.npy --energies {model}.npy --errors e.npy"
        ));
    }
    assert!(folder.read("dbn.npy") == folder.read("dbn.rtn.npy"));
    folder.run("export dbn -o plain.rtn");
    folder.fails("features plain.rtn test.npy -o f.npy --energies e.npy", &["--generative"]);

    folder.run("train train.npy --recipe small.toml -o patches");
    assert_eq!(folder.json("sample patches -o sheet.png --steps 20")["shape"]["width"], 5);
    folder.fails("score patches test.npy", &["`rbm` layer", "patch-rbm"]);
    folder.fails("export patches -o p.rtn --generative", &["starts with an `rbm` layer"]);
}
