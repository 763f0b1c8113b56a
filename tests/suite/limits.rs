//! The manual's limits on sizes: past each, the refusal comes before the memory is asked for.

use std::fs::File;

use retinula::Shape;

use crate::arrays::{gzip, idx, zip};
use crate::support::{Folder, assert_mentions, noise, npy_bytes};

#[test]
fn past_each_limit_a_command_refuses_in_little_memory_and_time() {
    let folder = Folder::new();
    // Its length is real, but it takes no room on disk.
    let sparse = |name: &str, start: &[u8], length: u64| {
        let file = File::options().write(true).open(folder.write(name, start)).unwrap();
        file.set_len(start.len() as u64 + length).unwrap();
    };
    let array = |name, shape: &[usize]| {
        sparse(name, &npy_bytes("|u1", false, shape, &[]), shape.iter().product::<usize>() as u64);
    };
    array("many.npy", &[30_000_000, 28, 28]);
    array("wide.npy", &[1, 4097, 4096]);
    array("uncut.npy", &[1, 32769, 32768]);
    sparse("batch.bin", &[], 3073 * 6_000_000);
    sparse("photo.pgm", b"P5 11586 11586 255\n", 11586 * 11586);
    sparse(
        "large.rtn",
        &std::fs::read(crate::support::repository("models/shapes.rtn")).unwrap(),
        20 << 30,
    );
    sparse("large.safetensors", &(10u64 << 30).to_le_bytes(), 20 << 30);
    sparse("large.toml", b"[[layer]]", 20 << 30);
    folder.write("line.csv", "1,".repeat(34 << 20));
    folder.write("claim.npz", zip(&[("x.npy", npy_bytes("<f8", false, &[1 << 40, 9], &[]))]));
    folder.write("claim.gz", gzip(&idx(&[u32::MAX, 1000, 1000], &[])));
    folder.save("small.npy", noise(10_001, Shape::new(4, 4, 1), 0));
    folder.save("large.npy", noise(2, Shape::new(200, 200, 1), 0));
    folder.write("each.txt", String::from_iter((0..10_001).map(|class| format!("{class}\n"))));
    folder.write(
        "tenth.txt",
        String::from_iter((0..10_001).map(|image| format!("{}\n", image % 1001))),
    );
    for (name, keys) in [
        ("pixels", "kind = 'pixels'".to_owned()),
        ("weights", "kind = 'rbm'\nhidden = 30000".into()),
        ("whitened", "kind = 'rbm'\nvisible = 'gaussian'\nwhiten = true".into()),
        ("patch", "kind = 'patch-rbm'\nsize = 129".into()),
        ("outputs", "kind = 'patch-rbm'\nfilters = 4000\npool = 1".into()),
        ("gibbs", "kind = 'cfa'\ninference = 'gibbs'\nfilters = 200\nimages = 60000".into()),
        ("deep", ["kind = 'rbm'"; 8].join("\n[[layer]]\n")),
    ] {
        folder.write(name, format!("[[layer]]\n{keys}"));
    }
    array("digits.npy", &[60_000, 28, 28]);
    folder.run("train small.npy --recipe pixels -o model");

    for (arguments, said) in [
        ("data convert many.npy -o out", "17179869184"),
        ("data convert batch.bin -o out", "17179869184"),
        ("data convert claim.npz -o out", "17179869184"),
        ("data convert claim.gz -o out", "17179869184"),
        ("data convert small.npy --size 4000 -o out", "17179869184"),
        ("train line.csv -o out", "67108864"),
        ("train wide.npy -o out", "16777216"),
        ("train small.npy --size 5000 -o out", "16777216"),
        ("train uncut.npy --tile 64 -o out", "1073741824"),
        ("train photo.pgm -o out", "134217728"),
        ("train large.npy --recipe weights -o out", "1073741824"),
        ("train large.npy --recipe whitened -o out", "16384"),
        ("train large.npy --recipe patch -o out", "16384"),
        ("train large.npy --recipe outputs -o out", "16777216"),
        ("train small.npy --recipe deep -o out", "limit is 16"),
        ("train digits.npy --recipe gibbs -o out", "online-vb"),
        ("train small.npy --recipe large.toml -o out", "1048576"),
        ("fit model small.npy --labels each.txt -o out", "10000"),
        ("fit model small.npy --labels tenth.txt --head svm -o out", "1000"),
        ("inspect large.rtn", "4294967295"),
        ("verify many.npy small.npy --board qemu-m4", "not a .rtn model"),
        ("inspect large.safetensors", "large.safetensors"),
        ("inspect many.npy", "many.npy"),
    ] {
        let output = folder.capped(arguments, "ulimit -d 200000; ulimit -t 10").output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "`{arguments}`: {error}");
        assert!(!error.contains("out of memory"), "`{arguments}`: {error}");
        assert_mentions(&error, &[said]);
        assert!(!folder.path("out").exists());
    }
}
