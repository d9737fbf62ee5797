//! The import rules: no cycles between files, and no import of a higher layer.
//!
//! An import is a `use` (a re-export too) or a qualified path, also inside a macro. It is an edge
//! to the file that defines the item, however many re-exports are in between.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Item, UseTree};
use walkdir::WalkDir;

/// The library's top-level modules. Each may import only those after it.
const LAYERS: [&str; 11] = [
    "testkit", "formats", "guard", "api", "engine", "storage", "runtime", "error", "recovery",
    "event", "fs",
];

type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    file: String,
    /// The items that it defines outside macros.
    items: BTreeSet<String>,
    /// The path of each name that a `use` binds.
    bindings: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    paths: Vec<Segments>,
}

enum Target {
    Module(Segments),
    /// The file that defines an item, or the name of an external crate.
    Source(String),
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Segments, Module>,
    /// The module that is being visited.
    current: Segments,
}

impl Crate {
    fn parse(directory: &str) -> Crate {
        let (root, mut parsed) = (Path::new(env!("CARGO_MANIFEST_DIR")), Crate::default());
        let entries = WalkDir::new(root.join(directory)).min_depth(1).into_iter();
        for entry in entries.filter_entry(|entry| entry.file_name() != "bin") {
            let path = entry.unwrap().into_path();
            let file = path.strip_prefix(root).unwrap().to_str().unwrap().replace('\\', "/");
            let Some(stem) = file[directory.len() + 1..].strip_suffix(".rs") else { continue };
            parsed.current = stem.split('/').map(String::from).collect();
            parsed.current.pop_if(|name| name == "mod" || matches!(stem, "lib" | "main"));
            parsed.get_current().file = file;
            parsed.visit_file(&syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap());
        }
        parsed
    }

    fn get_current(&mut self) -> &mut Module {
        self.modules.entry(self.current.clone()).or_default()
    }

    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let join = |name: &syn::Ident| -> Segments {
            prefix.iter().cloned().chain((name != "self").then(|| name.to_string())).collect()
        };
        let (path, alias): (Segments, _) = match tree {
            UseTree::Path(it) => return self.add_use(&join(&it.ident), &it.tree),
            UseTree::Group(it) => return it.items.iter().for_each(|it| self.add_use(prefix, it)),
            UseTree::Glob(_) => return self.get_current().globs.push(prefix.into()),
            UseTree::Name(it) => (join(&it.ident), None),
            UseTree::Rename(it) => (join(&it.ident), Some(it.rename.to_string())),
        };
        let name = alias.unwrap_or_else(|| path[path.len() - 1].clone());
        // `use name;` exports a local macro, and binds nothing new.
        if path != [name.as_str()] {
            self.get_current().bindings.insert(name, path.clone());
        }
        self.get_current().paths.push(path);
    }

    /// `None` if `name` is not in `scope`, or a macro defines it there.
    fn resolve_name(&self, scope: &[String], name: &str, is_prefix: bool) -> Option<Target> {
        let (module, child) = (&self.modules[scope], [scope, &[name.into()]].concat());
        let binding = module.bindings.get(name).filter(|path| !is_prefix || path[0] != name);
        let is_child = self.modules.contains_key(&child);
        // A function or a macro can have the name of a module.
        if is_child && (is_prefix || binding.is_none() && !module.items.contains(name)) {
            Some(Target::Module(child))
        } else if let Some(path) = binding {
            Some(self.resolve_path(scope, path, is_prefix))
        } else if module.items.contains(name) {
            Some(Target::Source(module.file.clone()))
        } else {
            let mut globs = module.globs.iter().filter(|path| path[0] != name);
            globs.find_map(|path| match self.resolve_path(scope, path, true) {
                Target::Module(inner) if inner.len() > scope.len() => {
                    self.resolve_name(&inner, name, is_prefix)
                }
                _ => None,
            })
        }
    }

    fn resolve_path(&self, scope: &[String], path: &[String], is_prefix: bool) -> Target {
        let mut scope = scope.to_vec();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => scope.clear(),
                "super" => drop(scope.pop()),
                "self" => {}
                _ => match self.resolve_name(&scope, name, is_prefix || index + 1 < path.len()) {
                    Some(Target::Module(inner)) => scope = inner,
                    Some(source) => return source,
                    None if index == 0 => return Target::Source(name.clone()),
                    None => return Target::Source(self.modules[&scope].file.clone()),
                },
            }
        }
        Target::Module(scope)
    }

    /// Each pair of an importing file and the file or crate that it imports.
    fn list_imports(&self) -> BTreeSet<(String, String)> {
        let mut imports = BTreeSet::new();
        for (scope, module) in &self.modules {
            let paths = module.paths.iter().map(|path| (path, false));
            for (path, is_glob) in paths.chain(module.globs.iter().map(|path| (path, true))) {
                let source = match self.resolve_path(scope, path, is_glob) {
                    Target::Source(source) => source,
                    Target::Module(inner) if is_glob => self.modules[&inner].file.clone(),
                    Target::Module(_) => continue,
                };
                imports.extend((source != module.file).then(|| (module.file.clone(), source)));
            }
        }
        imports
    }
}

impl Visit<'_> for Crate {
    fn visit_item(&mut self, item: &Item) {
        let name = match item {
            Item::Use(it) => return self.add_use(&[], &it.tree),
            Item::Mod(it) if it.content.is_some() => {
                let file = self.get_current().file.clone();
                self.current.push(it.ident.to_string());
                self.get_current().file = file;
                visit::visit_item(self, item);
                return drop(self.current.pop());
            }
            Item::Const(it) => Some(&it.ident),
            Item::Enum(it) => Some(&it.ident),
            Item::Fn(it) => Some(&it.sig.ident),
            Item::Static(it) => Some(&it.ident),
            Item::Struct(it) => Some(&it.ident),
            Item::Trait(it) => Some(&it.ident),
            Item::Type(it) => Some(&it.ident),
            _ => None,
        };
        self.get_current().items.extend(name.map(ToString::to_string));
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            let segments = path.segments.iter().map(|it| it.ident.to_string()).collect();
            self.get_current().paths.push(segments);
        }
        visit::visit_path(self, path);
    }

    /// syn parses neither macro bodies nor the lists in attributes.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let (mut paths, mut colon_count) = (vec![Segments::new()], 0);
        for token in tokens.clone() {
            match token {
                TokenTree::Punct(it) if it.as_char() == ':' => {
                    colon_count += 1;
                    continue;
                }
                TokenTree::Ident(it) if colon_count == 2 => {
                    paths.last_mut().unwrap().push(it.to_string());
                }
                TokenTree::Ident(it) => paths.push(vec![it.to_string()]),
                TokenTree::Group(it) => self.visit_token_stream(&it.stream()),
                _ => paths.push(Segments::new()),
            }
            colon_count = 0;
        }
        self.get_current().paths.extend(paths.into_iter().filter(|path| path.len() > 1));
    }
}

/// The top-level module of a file of the library; `None` for `lib.rs` and for an external crate.
fn get_layer(file: &str) -> Option<&str> {
    file.strip_prefix("src/")?.split(['/', '.']).next().filter(|name| *name != "lib")
}

#[test]
fn imports_resolve_to_the_defining_file() {
    let imports = Crate::parse("src").list_imports();
    let has_import = |from: &str, to: &str| imports.contains(&(from.into(), to.into()));
    assert!(has_import("src/recovery/refusal.rs", "src/event/enums.rs"), "a macro's item");
    assert!(has_import("src/event/digest.rs", "src/event/canonical.rs"), "a qualified path");
    assert!(has_import("src/event/json.rs", "serde_json"), "an external crate");
    assert!(!has_import("src/event/json.rs", "src/event/mod.rs"), "a re-export");
}

#[test]
fn no_files_form_an_import_cycle() {
    let mut cycles = Vec::new();
    for directory in ["src", "src/bin/keelog", "python/src", "node/native"] {
        let imports = Crate::parse(directory).list_imports();
        assert!(!imports.is_empty(), "{directory} has no imports");
        let graph: DiGraphMap<&String, ()> = imports.iter().map(|(from, to)| (from, to)).collect();
        for files in tarjan_scc(&graph).into_iter().filter(|files| files.len() > 1) {
            let edges =
                imports.iter().filter(|it| files.contains(&&it.0) && files.contains(&&it.1));
            cycles.push(String::from_iter(edges.map(|(from, to)| format!("{from} -> {to}\n"))));
        }
    }
    assert!(cycles.is_empty(), "import cycles:\n{}", cycles.join("\n"));
}

#[test]
fn no_file_imports_a_higher_layer() {
    let get_rank = |file: &str| LAYERS.iter().position(|layer| Some(*layer) == get_layer(file));
    let mut violations = BTreeSet::new();
    for (from, to) in Crate::parse("src").list_imports() {
        if let Some(layer) = get_layer(&from).filter(|layer| !LAYERS.contains(layer)) {
            violations.insert(format!("src/{layer} is not in LAYERS"));
        } else if from.ends_with("/tests.rs") && get_layer(&to) == Some("testkit") {
            // A module's own tests may use the simulated disk.
        } else if get_rank(&from).zip(get_rank(&to)).is_some_and(|(from, to)| to < from) {
            violations.insert(format!("{from} -> {to}"));
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn api_and_engine_import_nothing_from_the_file_backend() {
    let mut imports = Crate::parse("src").list_imports();
    imports.retain(|(from, to)| {
        matches!(get_layer(from), Some("api" | "engine"))
            && (to == "redb" || to == "src/storage/file.rs" || to.starts_with("src/storage/file/"))
    });
    assert!(imports.is_empty(), "{imports:#?}");
}
