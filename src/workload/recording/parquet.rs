//! Parquet recordings, whose rows are read as if they were JSON objects.

use parquet::file::reader::SerializedFileReader;
use parquet::record::{Field, Row};
use serde_json::Value;

use super::json::{Object, ParsedObject};
use super::{ReadResult, ReadResults, Settings, objects};
use crate::error::{Error, Result};
use crate::input::contain_panic;
use crate::model::Reading;

pub fn read(settings: &Settings) -> Result<(Reading, ReadResults)> {
    objects::read(settings, &|| {
        let path = settings.path.clone();
        let opened = contain_panic(|| SerializedFileReader::try_from(path.as_path()).map(IntoIterator::into_iter));
        let mut rows = Some(opened.map_err(|cause| Error::file("read", &path, cause))?);
        let parsed = (1..).map_while(move |number| -> Option<ParsedObject> {
            let open = rows.as_mut()?;
            match contain_panic(|| open.next().transpose()) {
                Ok(row) => Some(Ok((number, object(&row?)))),
                Err(cause) => {
                    rows = None;
                    Some(Err(ReadResult::Fatal(Error::file("read", &path, cause))))
                }
            }
        });
        Ok(Box::new(parsed))
    })
}

fn object(row: &Row) -> Object {
    row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()
}

fn value(field: &Field) -> Value {
    let date =
        |nanos: i128| jiff::Timestamp::from_nanosecond(nanos).map_or(Value::Null, |time| time.to_string().into());
    match field {
        Field::Null => Value::Null,
        Field::Str(text) => text.as_str().into(),
        Field::TimestampMillis(millis) => date(i128::from(*millis) * 1_000_000),
        Field::TimestampMicros(micros) => date(i128::from(*micros) * 1000),
        Field::Group(row) => object(row).into(),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        number => serde_json::from_str(&number.to_string()).unwrap_or(Value::Null),
    }
}
