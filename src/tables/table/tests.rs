use parquet::data_type::Int32Type;

use super::*;
use crate::model::Span;

#[derive(Clone, Debug, Default, PartialEq)]
struct LevelRow {
    level: u32,
}

columns!("levels.parquet" => LevelRow { level, });

#[test]
fn rows_that_are_too_many_for_one_group_are_split_and_read_back_together() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = Folder::create(scratch.path()).unwrap();
    let lengths = [3, MAX_GROUP_ROWS + 5, GROUP_ROWS, 1];
    let mut writer = Writer::create(&folder).unwrap();
    for (level, length) in (0..).zip(lengths) {
        writer.add(vec![LevelRow { level }; length]).unwrap();
    }
    writer.finish().unwrap();

    let file = open(&folder, LevelRow::FILE).unwrap();
    let largest = file.metadata().row_groups().iter().map(RowGroupMetaData::num_rows).max();
    assert_eq!(largest, Some(1_048_576));
    let mut read = Vec::new();
    let note_length = |chunk: &mut [LevelRow]| {
        read.push(chunk.len());
        Ok(())
    };
    read_chunks(&folder, &ReadFilter::WHOLE, LevelRow::eq, note_length).unwrap();
    assert_eq!(read, lengths);
}

/// Earlier releases wrote all spans of a pass as one row group.
#[test]
fn a_row_group_of_over_a_gibibyte_of_spans_opens() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = Folder::create(scratch.path()).unwrap();
    let written = (1 << 30) / size_of::<Span>() + 1;
    let schema = Arc::new(parse_message_type("message row { required int32 level; }").unwrap());
    let file = File::create(folder.path.join(Span::FILE)).unwrap();
    let mut file = SerializedFileWriter::new(file, schema, Arc::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int32Type>().write_batch(&vec![7; written], None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    file.close().unwrap();

    let mut read = 0;
    let count = |spans: &mut Vec<Span>| {
        read += spans.iter().filter(|span| span.level == 7).count();
        Ok(())
    };
    read_batches(&folder, count).unwrap();
    assert_eq!(read, written);
}

#[test]
fn a_row_group_is_skipped_only_if_none_of_its_requests_was_open_at_the_wanted_time() {
    use crate::model::RequestRow;

    let scratch = tempfile::tempdir().unwrap();
    let folder = Folder::create(scratch.path()).unwrap();
    let mut writer = Writer::create(&folder).unwrap();
    // The first group has a request that outlasts the second group. No request of the third has an end.
    for (due, end) in [(0, Some(50)), (20, Some(30)), (60, None)] {
        let row = RequestRow { due_ns: Nanos(due), end_ns: end.map(Nanos), ..RequestRow::default() };
        writer.add([row]).and_then(|()| writer.flush()).unwrap();
    }
    writer.finish().unwrap();
    let read_at = |time: i64| {
        let mut dues = Vec::new();
        let has_time = |times: RangeInclusive<Nanos>| times.contains(&Nanos(time));
        let collect = |rows: &mut Vec<RequestRow>| {
            dues.extend(rows.iter().map(|row| row.due_ns.0));
            Ok(())
        };
        read_some_batches(&folder, &ReadFilter::with_times(&has_time), collect).unwrap();
        dues
    };
    assert_eq!([25, 40, 55, 60].map(read_at), [vec![0, 20], vec![0], vec![], vec![60]]);
}
