//! From an image to a disk, and from that to a template: the snapshot that `run` clones.
//!
//! The guest unpacks the image, so no archive is ever opened on the host, and none of this needs
//! root. The template boots afresh, so that its RAM holds nothing left over from unpacking.

use std::io::{Read, Seek};

use ramet_core::{Context, Error, ErrorKind, Name, Result};
use ramet_node::{Artifact, Grants, NewVm, Product, RestoreOptions};
use ramet_protocol::service::Exec;
use ramet_snapshot::PAGE;
use ramet_store::{BootFiles, GuestKind, Linux, TemporaryFolders};

use crate::agent::Agent;
use crate::copy::{copy_in_chunks, feed, is_hang_up, tool};
use crate::environment::Environment;
use crate::image::{Catalog, Image};
use crate::kernel::{OwnKernel, linux_boot_files};
use crate::shape::Shape;

/// A guest fills whatever RAM it has with cached pages, so this is what bounds an import's memory.
/// Debian's cloud kernel needs 70 MiB to boot, and gives back half of that.
const UNPACKER_MEMORY: u64 = 76 << 20;

/// The template of `image` in this shape. It is built on first use.
pub fn template(env: &Environment, image: &Image, shape: &Shape) -> Result<Name> {
    let name = template_name(env, image, shape)?;
    let product = Product::Template(name.clone());
    build_once(env, &name, &product, || {
        let new = linux_vm(env, Name::generate("template"), image, shape, None)?;
        let _step = env.progress.step("booting the template");
        env.host.build(new, product.clone(), &mut |vm| {
            // Every clone then finds the way to its first command in memory. What becomes of this
            // one does not matter: an image need not have it.
            let command = Exec { argv: vec!["true".into()], ..Default::default() };
            Agent { host: env.host.as_ref(), vm }.exec(command)?.output().map(drop)
        })
    })?;
    Catalog::of(env).enter(image)?;
    Ok(name)
}

/// See [`Ramet::with_template`](crate::Ramet::with_template).
pub fn with_template<T>(
    env: &Environment,
    image: &str,
    shape: &Shape,
    options: &RestoreOptions,
    start: impl Fn(&Name) -> Result<T>,
) -> Result<Result<T>> {
    let check = || {
        shape.check()?;
        options.check_mode()?;
        options.grants.cpu.policy(shape.vcpus()?)
    };
    if let Err(refusal) = check() {
        return Ok(Err(refusal));
    }
    let catalog = Catalog::of(env);
    let image = catalog.open(image)?;
    if catalog.has(&image)? {
        let name = template_name(env, &image, shape)?;
        match start(&name) {
            // Another caller may have built it since, so asking again would not tell.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(_) if !env.host.has(Artifact::Product(Product::Template(name)))? => {}
            started => return Ok(started),
        }
    }
    Ok(start(&template(env, &image, shape)?))
}

/// Fetches what `text` names now, and builds its template in the default shape. If that fails, the
/// name stands for what it did before. Returns the name.
pub fn pull(env: &Environment, text: &str) -> Result<String> {
    let catalog = Catalog::of(env);
    let image = Image::fetch(env, text)?;
    let was_known = catalog.info(&image.name).is_ok();
    if let Err(error) = template(env, &image, &Shape::default()) {
        _ = catalog.abandon(&image, was_known);
        return Err(error);
    }
    Ok(image.name)
}

/// A VM that boots `image`, whose disk is unpacked first if need be.
pub fn linux_vm(
    env: &Environment,
    name: Name,
    image: &Image,
    shape: &Shape,
    kernel: Option<OwnKernel>,
) -> Result<NewVm> {
    let pages = image.disk_pages(shape.disk);
    let boot = linux_boot_files(env, kernel)?;
    let disk = image_disk(env, image, pages, &boot)?;
    let spec = shape.spec(&env.config, boot, GuestKind::Linux(image.linux(pages)))?;
    Ok(NewVm { name, spec, disk: Some(disk), grants: Grants::default() })
}

fn template_name(env: &Environment, image: &Image, shape: &Shape) -> Result<Name> {
    let assets = env.guest_assets()?;
    let cpus = (shape.vcpus()?, shape.cpu_model(&env.config));
    let key = (assets.id(), cpus, shape.layout()?, image.disk_pages(shape.disk));
    Ok(image.template_name(&serde_json::to_string(&key).expect("it is plain data")))
}

fn image_disk(env: &Environment, image: &Image, pages: u64, boot: &BootFiles) -> Result<Name> {
    let name = image.disk_name(pages);
    let product = Product::Disk(name.clone());
    build_once(env, &name, &product, || {
        let blank = blank_disk(env, pages)?;
        let _step = env.progress.step(&format!("unpacking {}", image.name));
        let linux = Linux { defaults: Default::default(), ..image.linux(pages) };
        let mut has_booted = false;
        let unpack_with = |memory, has_booted: &mut bool| {
            let shape = Shape { memory, ..Default::default() };
            let spec = shape.spec(&env.config, boot.clone(), GuestKind::Linux(linux.clone()))?;
            let disk = Some(blank.clone());
            let new =
                NewVm { name: Name::generate("unpack"), spec, disk, grants: Grants::default() };
            env.host.build(new, product.clone(), &mut |vm| {
                *has_booted = true;
                let agent = Agent { host: env.host.as_ref(), vm };
                image.for_each_layer(env, |layer| apply_layer(agent, layer))
            })
        };
        // A kernel that is not ours, or that is too large for a small VM, gets the default size.
        if boot.stock {
            let unpacked = unpack_with(Some(UNPACKER_MEMORY), &mut has_booted);
            if has_booted {
                return unpacked;
            }
        }
        unpack_with(None, &mut has_booted)
    })?;
    // An image that the name stands for already is kept until this one is known to work.
    Catalog::of(env).enter_if_new(image)?;
    Ok(name)
}

fn blank_disk(env: &Environment, pages: u64) -> Result<Name> {
    let name = Name::internal("blank", pages.to_string());
    build_once(env, &name, &Product::Disk(name.clone()), || {
        let mut stream = env.scratch_file()?;
        ramet_guest::blank_disk(pages * PAGE, &mut stream)
            .map_err(|error| Error::from_source(ErrorKind::Failed, error))?;
        stream.rewind().cannot("read the scratch file")?;
        env.host.put_disk(&name, pages, &mut stream)
    })?;
    Ok(name)
}

fn apply_layer(agent: Agent, layer: &mut dyn Read) -> Result<()> {
    let applied = feed(agent, tool(["apply-layer".as_ref()]), |input| {
        match copy_in_chunks(layer, input) {
            // If the tool stopped reading because the layer is corrupt, its digest says so best.
            Err(error) if is_hang_up(&error) => copy_in_chunks(layer, &mut std::io::sink()),
            other => other,
        }
    });
    applied.cannot("unpack a layer of the image")
}

/// Callers that come at the same time build it once between them.
fn build_once(
    env: &Environment,
    name: &Name,
    product: &Product,
    build: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let exists = || env.host.has(Artifact::Product(product.clone()));
    if exists()? {
        return Ok(());
    }
    let _turn = TemporaryFolders::new(&env.config.home).take_turn(name)?;
    if exists()? { Ok(()) } else { build() }
}
