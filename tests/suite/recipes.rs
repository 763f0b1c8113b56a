//! Recipe files, built-in recipes and the default one.

use retinula::export::export;
use retinula::recipe::Recipe;
use retinula::{Shape, train};

use crate::support::{Folder, assert_mentions, input, noise, try_train};

#[test]
fn a_mistake_is_shown_with_its_line() {
    let cases = [
        ("[[layer]]\nkind = 'rbm'\nhiden = 5", &["line 3", "hiden = 5", "mean `hidden`?"][..]),
        ("[[layer]]\nkind = 'cfa'\nsize = 5\nfilter = 3", &["line 4", "mean `filters`?"]),
        ("[[layer]]\nkind = 'rbm'\nLearning-Rate = 5", &["line 3", "mean `learning_rate`?"]),
        ("[[layer]]\nkind = 'patch_rbm'", &["line 2", "mean `patch-rbm`?"]),
        ("[[layer]]\nkind = 'rbm'\nvisible = 'Gauss'", &["line 3", "mean `gaussian`?"]),
        ("[[layers]]\nkind = 'rbm'", &["line 1", "mean `layer`?"]),
        ("[[layer]]\nkind = “rbm”", &["line 2", "straight quotes"]),
        ("[[layer]]\nkind = 'rbm'\nmomentum = 0,5", &["line 3", "decimal point"]),
        ("[[layer]]\nkind = 'rbm'\nwhiten = True", &["line 3", "true or false"]),
        ("[[layer]]\nkind: rbm", &["line 2", "key = value"]),
        ("[[layer]]\nkind = 'rbm'\n\nhidden = -5", &["line 4", "-5"]),
        ("[[layer]]\nkind = 'rbm'\nvisible = 'real'", &["line 3", "`gaussian`"]),
        ("[[layer]]\nkind = 'patch-rbm'\nsize = '6x6'", &["line 3", "[height, width]"]),
        ("[[layer]]\nkind = 'cfa'\ninference = 'em'", &["line 3", "`online-vb`"]),
        ("[[layer]]\nkind = 'cfa'\n[layer.priors]\na = 1", &["line 4", "`b`"]),
        ("[[layer]]\nkind = 'conv'", &["line 2", "`patch-rbm`"]),
        ("[[layer]]\nkind = 'rbm'\n[[layer]]\nhidden = 5", &["line 3", "needs a `kind`"]),
        ("[layer]\nkind = 'rbm'", &["line 1", "[[layer]]"]),
        ("epochs = 3\n[[layer]]\nkind = 'rbm'", &["line 1", "unknown key `epochs`"]),
        ("[[layer]]\nkind = rbm", &["line 2"]),
        ("", &["no [[layer]]"]),
    ];
    for (text, parts) in cases {
        assert_mentions(&Recipe::parse(text, "my.toml").unwrap_err().to_string(), parts);
    }
}

#[test]
fn a_value_that_cannot_work_is_refused_before_training_starts() {
    let cases = [
        ("kind = 'rbm'\nhidden = 0", "`hidden` is 0"),
        ("kind = 'rbm'\nbatch = 0", "`batch` is 0"),
        ("kind = 'rbm'\nlearning_rate = nan", "`learning_rate` is NaN"),
        ("kind = 'rbm'\nmomentum = 1", "`momentum` is 1"),
        ("kind = 'rbm'\nhidden = 4000000000", "the limit is"),
        ("kind = 'rbm'\nwhiten = true", "`whiten` needs visible = \"gaussian\""),
        ("kind = 'rbm'\nlearn_sigma = true", "`learn_sigma` needs"),
        ("kind = 'rbm'\nsteps = 0", "`steps` is 0"),
        ("kind = 'rbm'\nhalf_life = 0", "`half_life` is 0"),
        ("kind = 'rbm'\nshift = 12", "a shift of 12"),
        ("kind = 'rbm'\nvisible = 'gaussian'\ndelete = 144", "`delete` is 144"),
        ("kind = 'rbm'\nkeep_windows = true", "needs start = \"windows\""),
        ("kind = 'rbm'\nstart = 'windows'\nwindow = 12", "`window` is 12x12"),
        ("kind = 'rbm'\nstart = 'windows'\nwindow = 0", "`window` is 0x0"),
        ("kind = 'rbm'\nstart = 'windows'\nhidden = 5", "at least 6, one for each window"),
        ("kind = 'rbm'\nstart = 'transposed'", "an `rbm` layer below"),
        ("kind = 'rbm'\n[[layer]]\nkind = 'rbm'\nstart = 'transposed'\nhidden = 9", "must be 144"),
        ("kind = 'patch-rbm'\nsize = 13", "`size` is 13x13"),
        ("kind = 'patch-rbm'\npool = 9", "`pool` is 9x9"),
        ("kind = 'cfa'\nsize = [3, 13]", "`size` is 3x13"),
        ("kind = 'cfa'\ncrop = 6", "`crop` must be at least"),
        ("kind = 'cfa'\npasses = 0", "`passes` is 0"),
        ("kind = 'cfa'\nfilters = 0", "`filters` is 0"),
        ("kind = 'cfa'\nbatch = 0", "`batch` is 0"),
        ("kind = 'cfa'\npriors.f = 0", "`priors.f` is 0"),
        ("kind = 'cfa'\ninference = 'gibbs'\nburn_in = 5\nepochs = 5", "`burn_in` is 5"),
        ("kind = 'cfa'\nbatch = 4000000000", "bytes of weights"),
        ("kind = 'cfa'\ninference = 'vb'\njoint = true", "`joint` needs"),
        ("kind = 'rbm'\n[[layer]]\nkind = 'cfa'\njoint = true", "`joint` needs"),
        ("kind = 'rbm'\n[features]\nlayers = [1, 2]", "`layers` is [1, 2]"),
        ("kind = 'rbm'\n[features]\ngrids = [0]", "`grids` must"),
        ("kind = 'patch-rbm'\nstride = 0", "`stride` is 0"),
        ("kind = 'patch-rbm'\naverage = 2\naverage_stride = 3", "`average_stride` 3"),
        (
            "kind = 'patch-rbm'\nepochs = 1000000\n[[layer]]\nkind = 'patch-rbm'",
            "layer 2 (patch-rbm): `size` is 5x5",
        ),
    ];
    let images = noise(4, Shape::new(12, 12, 1), 0);
    for (keys, said) in cases {
        assert_mentions(
            &try_train(&images, &format!("[[layer]]\n{keys}")).unwrap_err().to_string(),
            &[said],
        );
    }
}

#[test]
fn a_value_that_does_not_suit_the_data_is_shown_with_its_line() {
    let folder = Folder::new();
    folder.save("images.npy", noise(4, Shape::new(12, 12, 1), 0));
    for (keys, said) in [
        ("kind = 'patch-rbm'\nfilters = 3\nsize = 13", ["line 6: layer 2", "\n    size = 13"]),
        ("kind = 'cfa'\n[layer.priors]\nf = 0", ["line 6: layer 2", "\n    f = 0"]),
        ("kind = 'rbm'\nhidden = 4000000000", ["line 3: layer 2", "[[layer]]"]),
    ] {
        folder.write("my.toml", format!("[[layer]]\nkind = 'pixels'\n[[layer]]\n{keys}"));
        folder.fails("train images.npy --recipe my.toml -o model", &said);
    }
}

#[test]
fn a_model_with_a_tiny_number_in_its_recipe_opens() {
    let folder = Folder::with_figures();
    folder.write("recipe.toml", "[[layer]]\nkind = 'rbm'\nepochs = 1\nweight_decay = 1e-6");
    folder.run("train train.npy --recipe recipe.toml -o model");
    assert_eq!(folder.json("inspect model")["features"], 256);
}

#[test]
fn a_recipe_saved_on_windows_trains_as_the_clean_one() {
    let folder = Folder::with_figures();
    let clean = "size = [10, 12]\n[[layer]]\nkind = \"rbm\"\nhidden = 9\nepochs = 1\n";
    let windows = format!("\u{FEFF}{}", clean.replace('\n', "\r\n"));
    let files = [
        clean.into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
    ];
    let models = files.map(|file: Vec<u8>| {
        folder.write("recipe.toml", file);
        folder.run("train train.npy --recipe recipe.toml -o model");
        folder.read("model")
    });
    assert!(models[0] == models[1] && models[0] == models[2]);
    assert_eq!(folder.json("inspect model")["macs"], 10 * 12 * 9);
}

#[test]
fn every_built_in_recipe_is_found_by_name_and_trains() {
    let folder = Folder::with_figures();
    assert_eq!(
        Recipe::built_in().map(|(name, _)| name).collect::<Vec<_>>(),
        ["cfa", "cifar-10", "dbn", "gaussian-rbm", "mnist", "rbm", "strokes"]
    );
    for (name, text) in Recipe::built_in() {
        let size = if text.contains("size") { 20 } else { 6 };
        // Sliding layers take as long on few images as on many, so those are cut short.
        let short = text
            .replace("\"patch-rbm\"", "\"patch-rbm\"\npatches = 2000")
            .replace("\"cfa\"", "\"cfa\"\nwarm_up = 8\nepochs = 2");
        folder.write("short.toml", &short);
        assert_eq!(Recipe::find(name.as_ref()).unwrap(), Recipe::parse(text, name).unwrap());
        let recipe = if short == text { name } else { "short.toml" };
        let train = format!("train train.npy --limit 20 --size {size} --recipe {recipe} -o model");
        assert!(folder.json(&train)["reconstruction_error"].is_f64());
    }
    folder.fails(
        "train train.npy --recipe deep -o model",
        &["deep", "cfa, cifar-10, dbn, gaussian-rbm, mnist, rbm, strokes"],
    );
}

#[test]
fn the_default_recipe_suits_any_shape_and_keeps_its_scratch_small() {
    let shapes = [
        (1, 1, 1),
        (1, 13, 1),
        (2, 2, 3),
        (3, 40, 1),
        (6, 6, 1),
        (8, 8, 1),
        (28, 28, 1),
        (32, 32, 3),
        (37, 91, 1),
        (96, 96, 3),
        (1, 32, 1),
        (1, 128, 6),
        (300, 1, 1),
        (1, 16_000, 1),
        (12, 12, 37),
        (16, 16, 200),
    ];
    for shape in shapes.map(|(height, width, channels)| Shape::new(height, width, channels)) {
        let mut recipe = Recipe::default_for(shape);
        if let retinula::layers::Settings::PatchRbm(layer) = &mut recipe.layers[0] {
            layer.epochs = 0;
        }
        let model =
            train::train(&noise(3, shape, 0), input(shape), &recipe, Default::default()).unwrap();
        let rtn = export(&model.network().unwrap()).unwrap();
        assert!(
            rtn.feature_shape().values() >= 80 && rtn.model().scratch_bytes() < 16_384,
            "{shape}"
        );
    }
}
