//! How Rust values become Parquet columns and back: plain, optional, or lists.

use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, Int32Type, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::RowGroupReader;
use parquet::file::writer::SerializedColumnWriter;

use crate::model::{Label, Mark, Work};
use crate::time::Nanos;

/// Few enough to stay in the CPU's cache between being decoded and being used.
const BATCH_ROWS: usize = 1024;

type Stored<V> = <<V as Value>::Physical as DataType>::T;

pub trait Value: Clone + PartialEq {
    type Physical: DataType;
    /// The type in a schema, and what follows the column's name there.
    const TYPE: (&str, &str);
    fn store(&self) -> Stored<Self>;
    fn load(stored: &Stored<Self>) -> Option<Self>;
}

macro_rules! value {
    ($type:ty, $physical:ty, $schema:expr, $store:expr, $load:expr) => {
        impl Value for $type {
            type Physical = $physical;
            const TYPE: (&str, &str) = $schema;
            fn store(&self) -> Stored<Self> {
                let store: fn(&Self) -> Stored<Self> = $store;
                store(self)
            }
            fn load(stored: &Stored<Self>) -> Option<Self> {
                let load: fn(&Stored<Self>) -> Option<Self> = $load;
                load(stored)
            }
        }
    };
}

const TEXT: (&str, &str) = ("binary", "(STRING)");

value!(bool, BoolType, ("boolean", ""), |value| *value, |stored| Some(*stored));
value!(f64, DoubleType, ("double", ""), |value| *value, |stored| Some(*stored).filter(|value| value.is_finite()));
value!(i64, Int64Type, ("int64", ""), |value| *value, |stored| Some(*stored));
value!(u64, Int64Type, ("int64", ""), |value| *value as i64, |stored| Some(*stored as u64));
value!(u32, Int32Type, ("int32", ""), |value| (*value).try_into().unwrap_or(i32::MAX), |stored| (*stored)
    .try_into()
    .ok());
value!(Nanos, Int64Type, ("int64", ""), |value| value.0, |stored| Some(Nanos(*stored)));
value!(Work, ByteArrayType, TEXT, |value| value.name().into(), |stored| Work::from_name(stored.as_utf8().ok()?));
value!(Mark, ByteArrayType, TEXT, |value| value.name().into(), |stored| Mark::from_name(stored.as_utf8().ok()?));

macro_rules! texts {
    ($($type:ty),*) => {$(
        value!($type, ByteArrayType, TEXT, |value| ByteArray::from(&**value), |stored| stored.as_utf8().ok().map(Into::into));
    )*};
}

texts!(Label, std::rc::Rc<str>, String);

/// Stores enums under the names that they have in JSON.
macro_rules! named {
    ($($type:ty),*) => {$(
        value!($type, ByteArrayType, TEXT, |value| serde_json::json!(value).as_str().unwrap_or_default().into(), |stored| {
            serde_json::from_value(stored.as_utf8().ok()?.into()).ok()
        });
    )*};
}

named!(
    crate::model::Phase,
    crate::model::Outcome,
    crate::model::OutputKind,
    crate::model::Metric,
    crate::model::KvPool,
    crate::model::CountSource,
    crate::model::CachedSource
);

/// A field of a row: one value, an optional one, or a list.
pub trait Field: Default {
    type Value: Value;
    const NULLABLE: bool;
    const REPEATED: bool;
    fn values(&self) -> &[Self::Value];
    fn add(&mut self, value: Self::Value);

    fn schema(&self, name: &str) -> String {
        let (physical, logical) = Self::Value::TYPE;
        match (Self::REPEATED, Self::NULLABLE) {
            (true, _) => format!(
                "required group {name} (LIST) {{ repeated group list {{ required {physical} element {logical}; }} }}"
            ),
            (_, true) => format!("optional {physical} {name} {logical};"),
            _ => format!("required {physical} {name} {logical};"),
        }
    }
}

impl<V: Value + Default> Field for V {
    type Value = V;
    const NULLABLE: bool = false;
    const REPEATED: bool = false;
    fn values(&self) -> &[V] {
        std::slice::from_ref(self)
    }
    fn add(&mut self, value: V) {
        *self = value;
    }
}

impl<V: Value> Field for Option<V> {
    type Value = V;
    const NULLABLE: bool = true;
    const REPEATED: bool = false;
    fn values(&self) -> &[V] {
        self.as_slice()
    }
    fn add(&mut self, value: V) {
        *self = Some(value);
    }
}

impl<V: Value> Field for Vec<V> {
    type Value = V;
    const NULLABLE: bool = true;
    const REPEATED: bool = true;
    fn values(&self) -> &[V] {
        self
    }
    fn add(&mut self, value: V) {
        self.push(value);
    }
}

/// Most columns repeat their value from one row to the next, so a conversion is reused while they do.
pub fn write<'a, F: Field + 'a>(
    fields: impl ExactSizeIterator<Item = &'a F>,
    mut column: SerializedColumnWriter,
) -> Result<()> {
    let mut stored: Vec<Stored<F::Value>> = Vec::with_capacity(fields.len());
    let (mut defined, mut repeated, mut last) = (Vec::new(), Vec::new(), None);
    for values in fields.map(F::values) {
        for value in values {
            let again = stored.last().filter(|_| last == Some(value)).cloned();
            stored.push(again.unwrap_or_else(|| value.store()));
            last = Some(value);
        }
        if F::NULLABLE {
            defined.extend(std::iter::repeat_n(i16::from(!values.is_empty()), values.len().max(1)));
        }
        if F::REPEATED {
            repeated.extend((0..values.len().max(1)).map(|position| i16::from(position > 0)));
        }
    }
    let (defined, repeated) = (F::NULLABLE.then_some(&defined[..]), F::REPEATED.then_some(&repeated[..]));
    column.typed::<<F::Value as Value>::Physical>().write_batch(&stored, defined, repeated)?;
    column.close()
}

/// Fills one field of the rows that it is given, with the next values of its column.
pub type Reader<Row> = Box<dyn FnMut(&mut [Row]) -> Result<()>>;

pub fn reader<Row, F: Field + 'static>(
    group: &dyn RowGroupReader,
    position: usize,
    field_of: impl Fn(&mut Row) -> &mut F + 'static,
) -> Result<Reader<Row>> {
    let depth = group.metadata().column(position).column_descr().max_def_level();
    let mut column = <F::Value as Value>::Physical::get_column_reader(group.get_column_reader(position)?)
        .ok_or(ParquetError::General("a column has the wrong type".into()))?;
    Ok(Box::new(move |rows| read(rows.iter_mut().map(&field_of), &mut column, depth)))
}

/// `depth` is the definition level of a value that is there, which depends on who wrote the file.
fn read<'a, F: Field + 'a>(
    mut fields: impl ExactSizeIterator<Item = &'a mut F>,
    column: &mut ColumnReaderImpl<<F::Value as Value>::Physical>,
    depth: i16,
) -> Result<()> {
    let (mut stored, mut defined, mut repeated) = (Vec::new(), Vec::new(), Vec::new());
    while fields.len() > 0 {
        stored.clear();
        defined.clear();
        repeated.clear();
        let (rows, _, levels) =
            column.read_records(fields.len().min(BATCH_ROWS), Some(&mut defined), Some(&mut repeated), &mut stored)?;
        if rows == 0 {
            return Err(ParquetError::General("a column has fewer rows than its row group claims".into()));
        }
        let (mut stored, mut field, mut last) = (stored.iter(), None, None::<(&Stored<F::Value>, Option<F::Value>)>);
        for position in 0..levels {
            if repeated.get(position).is_none_or(|level| *level == 0) {
                field = fields.next();
            }
            if defined.get(position).is_none_or(|level| *level == depth)
                && let (Some(field), Some(stored)) = (&mut field, stored.next())
            {
                if last.as_ref().is_none_or(|(before, _)| *before != stored) {
                    last = Some((stored, F::Value::load(stored)));
                }
                if let Some((_, Some(value))) = &last {
                    field.add(value.clone());
                }
            }
        }
    }
    Ok(())
}
