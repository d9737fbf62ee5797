//! All the state of a simulated machine: its tree of files, its steps and its faults.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Component, Path};
use std::sync::Arc;

use fastrand::Rng;

use super::node::{DirNode, FileNode, NodeId, WriteLossModel, choose_torn_length};
use super::{Crash, Fault};

const ROOT: NodeId = 0;
/// 2026-01-01.
const FIRST_MS: u64 = 1_767_225_600_000;

#[derive(Clone)]
pub(super) enum Node {
    File(Arc<FileNode>),
    Dir(Arc<DirNode>),
}

/// A write that has begun: the file, the offset and the bytes.
pub(super) type Write<'a> = (NodeId, usize, &'a [u8]);

/// The state of one process: its step count, scheduled faults and locks.
#[derive(Clone, Default)]
pub(super) struct Process {
    pub steps: u64,
    pub faults: BTreeMap<u64, Fault>,
    pub is_halted: bool,
    pub is_full: bool,
    pub writes_short: bool,
    pub locks: BTreeSet<NodeId>,
    in_flight: Option<(NodeId, usize, Arc<[u8]>)>,
}

#[derive(Clone)]
pub(super) struct Machine {
    nodes: Vec<Node>,
    pub rng: Rng,
    pub now_ms: u64,
    pub has_direct_io: bool,
    pub allows_threads: bool,
    pub process: Process,
    /// While recording: the machine as if halted in each step so far.
    pub recorded: Option<Vec<Machine>>,
}

impl Machine {
    pub(super) fn new(seed: u64) -> Machine {
        Machine {
            nodes: vec![Node::Dir(Arc::default())],
            rng: Rng::with_seed(seed),
            now_ms: FIRST_MS,
            has_direct_io: true,
            allows_threads: false,
            process: Process::default(),
            recorded: None,
        }
    }

    fn copy(&self, process: Process) -> Machine {
        Machine {
            nodes: self.nodes.clone(),
            rng: self.rng.clone(),
            process,
            recorded: None,
            ..*self
        }
    }

    pub(super) fn check_running(&self) -> io::Result<()> {
        if self.process.is_halted { Err(io::Error::other("simulated crash")) } else { Ok(()) }
    }

    /// Begins a step. True if it is to fail.
    pub(super) fn step(&mut self, write: Option<Write<'_>>) -> io::Result<bool> {
        self.check_running()?;
        let halted = |process: &Process| Process {
            is_halted: true,
            in_flight: write.map(|(id, offset, bytes)| (id, offset, bytes.into())),
            ..process.clone()
        };
        if self.recorded.is_some() {
            let copy = self.copy(halted(&self.process));
            self.recorded.get_or_insert_default().push(copy);
        }
        let fault = self.process.faults.remove(&self.process.steps);
        match fault {
            Some(Fault::Halt) => self.process = halted(&self.process),
            Some(Fault::Full) => self.process.is_full = true,
            Some(Fault::ShortWrites) => self.process.writes_short = true,
            Some(Fault::Evict) => {
                for node in &mut self.nodes {
                    if let Node::File(file) = node {
                        Arc::make_mut(file).evict();
                    }
                }
            }
            Some(Fault::Error) | None => {}
        }
        self.check_running()?;
        self.process.steps += 1;
        Ok(fault == Some(Fault::Error))
    }

    /// Begins a step that does nothing if it fails.
    pub(super) fn begin_atomic_step(&mut self) -> io::Result<()> {
        if self.step(None)? { Err(io_error()) } else { Ok(()) }
    }

    pub(super) fn after(&self, crash: Crash, seed: u64) -> Machine {
        let mut next = self.copy(Process::default());
        // The next process must not draw the random numbers that this one did, or would have.
        let mut loss_model = WriteLossModel::new(next.rng.u64(..) ^ Rng::with_seed(seed).u64(..));
        (next.rng, next.now_ms) = (loss_model.rng.fork(), self.now_ms + 1000);
        if let Some((id, offset, bytes)) = &self.process.in_flight
            && let Ok(file) = next.file_mut(*id)
        {
            let is_torn = crash == Crash::Kill && loss_model.rng.bool();
            let len = is_torn
                .then(|| choose_torn_length(&file.cached, *offset, bytes, &mut loss_model.rng));
            file.write(*offset, &bytes[..len.unwrap_or(bytes.len())]);
        }
        if crash == Crash::PowerCut {
            for node in &mut next.nodes {
                match node {
                    Node::File(file) if file.is_durable() => {}
                    Node::Dir(dir) if dir.is_synced() => {}
                    Node::File(file) => Arc::make_mut(file).cut_power(&mut loss_model),
                    Node::Dir(dir) => Arc::make_mut(dir).cut_power(&mut loss_model),
                }
            }
        }
        next
    }

    pub(super) fn file(&self, id: NodeId) -> io::Result<&FileNode> {
        match &self.nodes[id] {
            Node::File(file) => Ok(file),
            Node::Dir(_) => Err(ErrorKind::IsADirectory.into()),
        }
    }

    pub(super) fn file_mut(&mut self, id: NodeId) -> io::Result<&mut FileNode> {
        match &mut self.nodes[id] {
            Node::File(file) => Ok(Arc::make_mut(file)),
            Node::Dir(_) => Err(ErrorKind::IsADirectory.into()),
        }
    }

    pub(super) fn dir(&self, id: NodeId) -> io::Result<&DirNode> {
        match &self.nodes[id] {
            Node::Dir(dir) => Ok(dir),
            Node::File(_) => Err(ErrorKind::NotADirectory.into()),
        }
    }

    pub(super) fn dir_mut(&mut self, id: NodeId) -> io::Result<&mut DirNode> {
        match &mut self.nodes[id] {
            Node::Dir(dir) => Ok(Arc::make_mut(dir)),
            Node::File(_) => Err(ErrorKind::NotADirectory.into()),
        }
    }

    pub(super) fn find(&self, path: &Path) -> io::Result<NodeId> {
        path.components().try_fold(ROOT, |id, part| match part {
            Component::Normal(name) => {
                let found = self.dir(id)?.cached.get(&*name.to_string_lossy());
                found.copied().ok_or(ErrorKind::NotFound.into())
            }
            Component::ParentDir => Err(ErrorKind::InvalidInput.into()),
            _ => Ok(id),
        })
    }

    /// The directory that holds `path`, and its name there.
    pub(super) fn resolve_parent(&self, path: &Path) -> io::Result<(NodeId, String)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        Ok((self.find(parent)?, name.to_string_lossy().into()))
    }

    pub(super) fn add(&mut self, path: &Path, node: Node) -> io::Result<NodeId> {
        let ((parent, name), id) = (self.resolve_parent(path)?, self.nodes.len());
        self.dir_mut(parent)?.edit(vec![(name, Some(id))]);
        self.nodes.push(node);
        Ok(id)
    }

    pub(super) fn unlink(&mut self, path: &Path) -> io::Result<()> {
        self.file(self.find(path)?)?;
        let (parent, name) = self.resolve_parent(path)?;
        self.dir_mut(parent)?.edit(vec![(name, None)]);
        Ok(())
    }
}

pub(super) fn io_error() -> io::Error {
    io::Error::other("simulated I/O error")
}
