//! `data get`, against a server on the loopback address.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use retinula::data::download::{File, download};
use retinula::data::{self, Options};
use sha2::{Digest, Sha256};

use crate::arrays::{classes, gzip, idx, zip};
use crate::pictures::grey;
use crate::support::{Folder, assert_mentions};

/// Answers one request with each reply in turn, and gives the server's address.
fn serve(replies: Vec<Vec<u8>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (reply, connection) in replies.into_iter().zip(listener.incoming()) {
            let mut connection = connection.unwrap();
            BufReader::new(&connection).lines().map_while(Result::ok).find(String::is_empty);
            connection.write_all(&reply).unwrap();
        }
    });
    url
}

fn reply(status: &str, kind: &str, length: usize, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    [head.as_bytes(), body].concat()
}

fn ok(body: &[u8]) -> Vec<u8> {
    reply("200 OK", "application/octet-stream", body.len(), body)
}

fn fetch(folder: &Folder, files: &[(&str, Vec<u8>)]) -> retinula::Result<()> {
    let sums: Vec<String> =
        files.iter().map(|(_, body)| hex::encode(Sha256::digest(body))).collect();
    let list: Vec<File> =
        files.iter().zip(&sums).map(|((name, _), sha256)| File { name, sha256 }).collect();
    download(
        &serve(files.iter().map(|(_, body)| ok(body)).collect()),
        &list,
        &folder.path("data-sets/set"),
    )
}

fn tar_gz(name: &str, claimed: u64, body: &[u8]) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_size(claimed);
    header.set_mode(0o644);
    header.set_cksum();
    let mut builder = tar::Builder::new(Vec::new());
    builder.append(&header, body).unwrap();
    gzip(&builder.into_inner().unwrap())
}

fn assert_nothing_cached(folder: &Folder) {
    assert_eq!(std::fs::read_dir(folder.path("data-sets")).unwrap().count(), 0);
}

#[test]
fn plain_files_and_archives_arrive_ready_to_read() {
    let picture = grey(3, 0);
    let pictures = tar_gz("101_ObjectCategories/ant/1.png", picture.len() as u64, &picture);
    let sets = [
        (
            vec![
                ("train-images-idx3-ubyte.gz", gzip(&idx(&[1, 1, 1], &[0]))),
                ("train-labels-idx1-ubyte.gz", gzip(&idx(&[1], &[4]))),
            ],
            "4",
        ),
        (
            vec![("a.tar.gz", tar_gz("cifar-10-batches-bin/data_batch_1.bin", 3073, &[5; 3073]))],
            "5",
        ),
        (
            vec![(
                "a.zip?download=1",
                zip(&[
                    ("__MACOSX/._101_ObjectCategories.tar.gz", vec![]),
                    ("a/101_ObjectCategories.tar.gz", pictures),
                ]),
            )],
            "ant",
        ),
    ];
    for (files, class) in sets {
        let folder = Folder::new();
        fetch(&folder, &files).unwrap();
        let dataset = data::load(
            &folder.path("data-sets/set"),
            &Options { labelled: true, ..Options::default() },
        );
        assert_eq!(classes(&dataset.unwrap()), [class]);
    }
}

#[test]
fn a_refusal_a_page_half_a_body_or_other_bytes_are_errors_and_nothing_is_cached() {
    let cases = [
        (reply("403 Forbidden", "text/plain", 0, b""), "403"),
        (reply("200 OK", "text/html; charset=utf-8", 6, b"<html>"), "HTML page"),
        (reply("200 OK", "application/gzip", 1000, &[0; 500]), "broke off"),
        (ok(b"something else"), "should be 440fcabf"),
    ];
    for (reply, said) in cases {
        let folder = Folder::new();
        folder.fails(
            &format!("data get mnist --mirror {}", serve(vec![reply])),
            &["train-images-idx3-ubyte.gz", said],
        );
        assert_nothing_cached(&folder);
    }
}

#[test]
fn an_archive_that_escapes_its_folder_or_claims_terabytes_is_refused() {
    for (archive, said) in [
        (tar_gz("../../../escaped", 1, &[0]), "outside"),
        (tar_gz("huge", 1 << 42, &[0]), "the limit is"),
    ] {
        let folder = Folder::new();
        assert_mentions(
            &fetch(&folder, &[("fine", vec![1]), ("a.tar.gz", archive)]).unwrap_err().to_string(),
            &[said],
        );
        assert_nothing_cached(&folder);
        assert!(!folder.path("escaped").exists());
    }
}

#[test]
fn a_set_that_is_already_there_is_found_by_name_with_its_class_names() {
    let folder = Folder::new();
    for half in ["train", "t10k"] {
        let pixels: Vec<u8> = [[0; 4], [255; 4]].concat();
        folder.write(
            &format!("data-sets/fashion-mnist/{half}-images-idx3-ubyte"),
            idx(&[2, 2, 2], &pixels),
        );
        folder.write(
            &format!("data-sets/fashion-mnist/{half}-labels-idx1-ubyte"),
            idx(&[2], &[9, 1]),
        );
    }
    assert_mentions(&folder.run("data get fashion-mnist"), &["data-sets/fashion-mnist"]);
    folder.run("train fashion-mnist -o model");
    folder.run("fit model fashion-mnist -o model");
    assert_mentions(
        &folder.run("predict model fashion-mnist"),
        &["fashion-mnist#0\tAnkle boot\t", "fashion-mnist#1\tTrouser\t"],
    );
}
