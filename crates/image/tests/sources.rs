//! Every source beside skopeo and umoci, a real registry with a login, and a registry that misbehaves.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use ramet_image::{Credentials, Descriptor, Digest, Image, Manifest, Registry, Result};
use tempfile::TempDir;

fn shell(folder: &Path, script: &str) {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A folder with `one.tar`, `two.tar`, and the layout `layout` whose image `v1` is made of them.
fn fixture() -> TempDir {
    let work = tempfile::tempdir().unwrap();
    shell(
        work.path(),
        "mkdir one two; seq 100000 > one/numbers; echo 2 > two/file; tar -C one -cf one.tar .; tar -C two -cf two.tar .
         umoci init --layout layout; umoci new --image layout:v1
         for layer in one two two; do umoci raw add-layer --image layout:v1 $layer.tar; done
         umoci config --image layout:v1 --config.env A=b --config.entrypoint run --config.cmd it --config.user me --config.workingdir /app
         umoci gc --layout layout",
    );
    work
}

fn open(work: &Path, source: &str) -> Result<Image> {
    Image::open(&source.replace('%', work.to_str().unwrap()).parse()?)
}

fn contents(image: &Image) -> Result<Vec<Vec<u8>>> {
    let read = |layer| {
        let mut content = Vec::new();
        image.read_layer(layer, |_| ())?.read_to_end(&mut content)?;
        Ok(content)
    };
    image.layers.iter().map(read).collect()
}

fn assert_is_fixture(work: &Path, image: &Image) {
    assert!(
        contents(image).unwrap()
            == ["one.tar", "two.tar", "two.tar"].map(|name| fs::read(work.join(name)).unwrap())
    );
    let config = &image.config;
    assert_eq!(
        [&config.env[0], &config.entrypoint[0], &config.cmd[0], &config.user, &config.working_dir],
        ["A=b", "run", "it", "me", "/app"]
    );
}

fn failure(image: Result<Image>) -> String {
    image.and_then(|image| contents(&image)).map(drop).unwrap_err().to_string()
}

#[test]
fn layouts_and_archives_yield_the_same_image() {
    let work = fixture();
    shell(
        work.path(),
        "skopeo copy oci:layout:v1 oci-archive:oci.tar:v1; skopeo copy oci:layout:v1 docker-archive:saved.tar:app:v1
         skopeo copy --dest-compress-format zstd docker-archive:saved.tar oci:zstd:v1; gzip -k saved.tar",
    );
    for source in [
        "%/layout",
        "oci:%/layout:v1",
        "%/oci.tar",
        "%/saved.tar",
        "docker-archive:%/saved.tar:app:v1",
        "%/saved.tar.gz",
        "%/zstd",
    ] {
        assert_is_fixture(work.path(), &open(work.path(), source).unwrap());
    }
}

#[test]
fn a_root_file_system_is_one_layer_whose_digest_follows_its_content() {
    let work = fixture();
    shell(work.path(), "gzip -k one.tar");
    assert!(
        contents(&open(work.path(), "%/one.tar.gz").unwrap()).unwrap()
            == [fs::read(work.path().join("one.tar")).unwrap()]
    );

    let image = open(work.path(), "%/two").unwrap();
    ramet_files::unpack(contents(&image).unwrap()[0].as_slice(), None, &work.path().join("out"))
        .unwrap();
    assert_eq!(fs::read(work.path().join("out/file")).unwrap(), b"2\n");
    assert_eq!(open(work.path(), "%/two/").unwrap().digest, image.digest);
    shell(work.path(), "cp -p two/file before; echo 3 > two/file; touch -r before two/file");
    assert_ne!(open(work.path(), "%/two").unwrap().digest, image.digest);
}

#[test]
fn faulty_images_are_refused_with_a_reason() {
    let largest = "layout/blobs/sha256/$(ls -S layout/blobs/sha256 | head -1)";
    for (damage, source, reason) in [
        (
            format!("printf x | dd of={largest} bs=1 seek=4 conv=notrunc"),
            "%/layout",
            "is corrupt: its content has the digest",
        ),
        (format!("truncate -s 1000 {largest}"), "%/layout", "cut off after 1000"),
        (format!("rm {largest}"), "%/layout", "lacks its file"),
        (
            "skopeo copy oci:layout:v1 docker-archive:s.tar; sed -i s/^99999$/00000/ s.tar".into(),
            "%/s.tar",
            "is corrupt",
        ),
        ("umoci config --image layout:v1 --architecture arm64".into(), "%/layout", "linux/arm64"),
        ("umoci tag --image layout:v1 v2".into(), "%/layout", "choose one"),
        ("true".into(), "%/one/numbers", "not a tar archive"),
        ("true".into(), "%/absent", "No such file"),
    ] {
        let work = fixture();
        shell(work.path(), &damage);
        let error = failure(open(work.path(), source));
        assert!(error.contains(reason), "{damage}: {error}");
    }
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn registry(reference: &str, password: &'static str) -> Registry {
    Registry::new(reference.parse().unwrap(), move |_| {
        Ok(Some(Credentials::Password { user: "me".into(), password: password.into() }))
    })
}

#[test]
fn a_real_registry_serves_images_and_takes_blobs_after_a_login() {
    let work = fixture();
    shell(work.path(), "htpasswd -Bbc users me secret");
    let config = "{version: 0.1, log: {accesslog: {disabled: true}}, storage: {filesystem: {rootdirectory: ./data}}, http: {addr: '127.0.0.1:0'}, auth: {htpasswd: {realm: test, path: users}}}";
    fs::write(work.path().join("config.yml"), config).unwrap();
    let mut server = Server(
        Command::new("docker-registry")
            .args(["serve", "config.yml"])
            .current_dir(&work)
            .stderr(Stdio::piped())
            .spawn()
            .expect("docker-registry"),
    );
    let mut log =
        BufReader::new(server.0.stderr.take().unwrap()).lines().map_while(std::io::Result::ok);
    let host = log
        .find_map(|line| Some(line.split_once("listening on ")?.1.split('"').next()?.to_owned()))
        .unwrap();
    std::thread::spawn(|| log.count());

    for (format, tag) in [("oci", "a"), ("v2s2", "b")] {
        shell(
            work.path(),
            &format!(
                "skopeo copy --format {format} --digestfile digest --dest-tls-verify=false --dest-creds me:secret oci:layout:v1 docker://{host}/app:{tag}"
            ),
        );
        let digest = fs::read_to_string(work.path().join("digest")).unwrap();
        for reference in [format!("{host}/app:{tag}"), format!("{host}/app@{digest}")] {
            let image = Image::from_registry(registry(&reference, "secret")).unwrap();
            assert_eq!(image.digest.to_string(), digest);
            assert_is_fixture(work.path(), &image);
        }
    }
    assert!(
        failure(Image::from_registry(registry(&format!("{host}/app:a"), "wrong")))
            .contains("refused the stored login")
    );
    assert!(
        failure(Image::from_registry(registry(&format!("{host}/app:c"), "secret")))
            .contains("app:c was not found")
    );

    let ours = registry(&format!("{host}/other:t"), "secret");
    let blob = Descriptor {
        media_type: "application/x-test".into(),
        digest: Digest::of(b"{}"),
        size: 2,
        annotations: [].into(),
    };
    assert!(!ours.has_blob(&blob.digest).unwrap());
    ours.push_blob(&blob, || Ok(&b"{}"[..])).unwrap();
    assert!(ours.has_blob(&blob.digest).unwrap());
    let manifest = Manifest { config: blob.clone(), layers: vec![blob.clone()] };
    ours.push_manifest(&manifest).unwrap();
    assert_eq!(ours.manifest().unwrap(), manifest);
    assert_eq!(std::io::read_to_string(ours.blob(&blob).unwrap()).unwrap(), "{}");
}

/// Serves each request, given in lower case, with what `respond` returns for it and the server's own address.
fn serve(mut respond: impl FnMut(&str, &str) -> Vec<u8> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    let own = host.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map_while(std::io::Result::ok) {
            let lines: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(std::io::Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let _ = stream.write_all(&respond(&lines.join("\n").to_lowercase(), &own));
        }
    });
    host
}

fn response(head: &str, body: &[u8]) -> Vec<u8> {
    [
        format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len())
            .as_bytes(),
        body,
    ]
    .concat()
}

/// A registry with tokens that fails its first request, and sends blobs from another host, `piece` bytes a connection.
fn unsteady_registry(work: &Path, piece: usize, storage_log: Arc<Mutex<String>>) -> String {
    let blobs = work.join("layout/blobs/sha256");
    let blob = move |request: &str| {
        fs::read(blobs.join(&request.split_once("sha256:").unwrap().1[..64])).unwrap()
    };
    let stored = blob.clone();
    let storage = serve(move |request, _| {
        storage_log.lock().unwrap().push_str(request);
        let from = request
            .split_once("bytes=")
            .map_or(0, |(_, range)| range.split('-').next().unwrap().parse().unwrap());
        let content = &stored(request)[from..];
        let mut whole = response(if from > 0 { "206 Partial" } else { "200 OK" }, content);
        whole.truncate(whole.len() - content.len().saturating_sub(piece));
        whole
    });
    let index = fs::read(work.join("layout/index.json")).unwrap();
    let mut requests = 0;
    serve(move |request, own| {
        requests += 1;
        let path = request.split(' ').nth(1).unwrap();
        if requests == 1 {
            response("503 Busy", b"")
        } else if path.starts_with("/token?")
            && path.contains("service=a%2cb")
            && request.contains("authorization: basic")
        {
            response("200 OK", br#"{"token": "granted"}"#)
        } else if !request.contains("authorization: bearer granted") {
            response(
                &format!(
                    "401 No\r\nWWW-Authenticate: Bearer service=\"a,b\",realm=\"http://{own}/token\""
                ),
                b"",
            )
        } else if path.contains("/blobs/") {
            response(&format!("307 Moved\r\nLocation: http://{storage}{path}"), b"")
        } else if path.ends_with("/latest") || path.ends_with(Digest::of(b"").hex()) {
            response("200 OK", &index)
        } else {
            response("200 OK", &blob(path))
        }
    })
}

#[test]
fn a_pull_survives_failures_and_keeps_its_token_from_other_hosts() {
    let work = fixture();
    let storage_log = Arc::default();
    let host = unsteady_registry(work.path(), 20_000, Arc::clone(&storage_log));
    assert_is_fixture(
        work.path(),
        &Image::from_registry(registry(&format!("{host}/app"), "secret")).unwrap(),
    );
    let storage_log = storage_log.lock().unwrap().clone();
    assert!(
        storage_log.contains("range: bytes=20000-") && !storage_log.contains("authorization"),
        "{storage_log}"
    );

    let pinned = format!("{host}/app@{}", Digest::of(b""));
    assert!(failure(Image::from_registry(registry(&pinned, "secret"))).contains("is corrupt"));
}

#[test]
fn a_download_that_never_advances_is_reported_as_cut_off() {
    let work = fixture();
    let host = unsteady_registry(work.path(), 0, Arc::default());
    assert!(
        failure(Image::from_registry(registry(&format!("{host}/app"), "secret")))
            .contains("was cut off after 0 of")
    );
}

/// Hands out tokens that say their own scope, and leaves all else to `respond`.
fn registry_with_tokens(mut respond: impl FnMut(&str) -> Vec<u8> + Send + 'static) -> String {
    serve(move |request, own| {
        if request.starts_with("get /token?") {
            let scope = if request.contains("push") { "push" } else { "pull" };
            response("200 OK", format!(r#"{{"token": "{scope}"}}"#).as_bytes())
        } else if request.contains("authorization: bearer") {
            respond(request)
        } else {
            response(
                &format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{own}/token\""),
                b"",
            )
        }
    })
}

#[test]
fn a_push_asks_about_blobs_with_a_token_that_may_push() {
    let host = registry_with_tokens(|request| {
        response(if request.contains("bearer push") { "404 Not Found" } else { "403 No" }, b"")
    });
    let new = registry(&format!("{host}/new"), "secret");
    assert!(new.has_blob(&Digest::of(b"")).is_err());
    let new = registry(&format!("{host}/new"), "secret").for_pushing();
    assert!(!new.has_blob(&Digest::of(b"")).unwrap());
}

#[test]
fn a_redirect_within_the_registry_keeps_the_login() {
    let host = registry_with_tokens(|request| match request.split(' ').nth(1).unwrap() {
        "/moved/again" => response("200 OK", b""),
        "/moved/once" => response("302 Found\r\nLocation: again", b""),
        _ => response("307 Moved\r\nLocation: /moved/once", b""),
    });
    let name = host.replace("127.0.0.1", "registry.localhost");
    assert!(registry(&format!("{name}/app"), "secret").has_blob(&Digest::of(b"")).unwrap());
}

#[test]
fn a_busy_registry_is_left_alone_for_as_long_as_it_asks() {
    let mut first_asked = None;
    let host = serve(move |_, _| {
        let waited = first_asked.get_or_insert_with(std::time::Instant::now).elapsed();
        match waited.as_millis() {
            0..100 => response("429 Wait\r\nRetry-After: 1", b""),
            100..1000 => response("403 Too soon", b""),
            _ => response("200 OK", b""),
        }
    });
    assert!(registry(&format!("{host}/app"), "secret").has_blob(&Digest::of(b"")).unwrap());

    for wait in ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"] {
        let host = serve(move |_, _| response(&format!("503 Later\r\nRetry-After: {wait}"), b""));
        let refusal = registry(&format!("{host}/app"), "secret").has_blob(&Digest::of(b""));
        assert!(refusal.unwrap_err().to_string().contains("asks to be tried again in"), "{wait}");
    }
}
