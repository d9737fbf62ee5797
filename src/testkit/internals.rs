//! What keelog's own tests and fuzz targets need to get past checksums and compression. No part of the API.

use crate::Event;
use crate::event::codec::{Encoder, Entry};
use crate::storage::Position;
use crate::storage::file::wal::block::{BlockEncoder, DIRECTORY_MAGIC, RECORDS_MAGIC, find_blocks};
use crate::storage::file::wal::directory::{BlockEntry, Directory};
use crate::storage::file::wal::header::{Contents, Header};
use crate::storage::file::wal::record::{self, Batch};

/// Decodes a record's payload, and returns it encoded again, with its event if it is one.
pub fn recode(payload: &[u8]) -> Option<(Vec<u8>, Option<Event<'_>>)> {
    let (entry, mut bytes) = (Entry::decode(payload).ok()?, Vec::new());
    Encoder(&mut bytes).entry(&entry);
    assert_eq!(Entry::decode(&bytes).as_ref(), Ok(&entry), "an entry survives its encoding");
    Some((bytes, if let Entry::Event(event, _) = entry { Some(event) } else { None }))
}

/// Writes each payload into `segment` as a batch with good checksums, as long as they fit.
pub fn fill_segment<'a>(segment: &mut [u8], payloads: impl IntoIterator<Item = &'a [u8]>) {
    let Ok(header) = Header::decode(segment) else { return };
    let mut offset = Position::START.offset() as usize;
    for payload in payloads {
        let mut framed = Vec::new();
        Batch::after(&mut framed).push(|out| out.extend_from_slice(payload));
        let Some(place) = segment.get_mut(offset..offset + framed.len()) else { return };
        place.copy_from_slice(&framed);
        record::write_checksums(place, header.salt, offset as u32, offset as u32);
        offset += place.len();
    }
}

/// Returns the bytes of `file`, and then the contents of its compressed blocks.
pub fn expand_blocks(file: &[u8]) -> Vec<u8> {
    let mut bytes = file.to_vec();
    for (_, block) in find_blocks(RECORDS_MAGIC, file).chain(find_blocks(DIRECTORY_MAGIC, file)) {
        block.decompress(&mut bytes).expect("its checksum is good");
    }
    bytes
}

/// Passes the contents of each block, and last the directory's, through `edit`, and returns a file
/// with good checksums. `None` unless `file` is a good compressed one.
pub fn edit_blocks(file: &[u8], mut edit: impl FnMut(&mut Vec<u8>)) -> Option<Vec<u8>> {
    let mut header = Header::decode(file).ok()?;
    let Contents::Blocks { last_number, directory_offset } = header.contents else { return None };
    let mut directory = Directory::parse(file.get(directory_offset as usize..)?, &header)?;
    let (mut encoder, mut output) = (BlockEncoder::new().ok()?, header.encode_sealed_block());
    for (entry, (_, block)) in directory.blocks.iter_mut().zip(find_blocks(RECORDS_MAGIC, file)) {
        let (offset, mut plain) = (output.len() as u32, Vec::new());
        block.decompress(&mut plain)?;
        edit(&mut plain);
        let crc = encoder.encode(RECORDS_MAGIC, &plain, &mut output).ok()?;
        *entry = BlockEntry { offset, plain_len: plain.len() as u32, crc };
    }
    header.contents = Contents::Blocks { last_number, directory_offset: output.len() as u32 };
    let mut plain = postcard::to_vec(&directory).ok()?;
    edit(&mut plain);
    encoder.encode(DIRECTORY_MAGIC, &plain, &mut output).ok()?;
    header.size = output.len() as u32;
    let header = header.encode();
    output[..header.len()].copy_from_slice(&header);
    Some(output)
}
