//! How Rust values become Parquet columns and back: plain, optional, or lists.

use std::hash::Hash;

use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, Int32Type, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::RowGroupReader;
use parquet::file::writer::SerializedColumnWriter;

use crate::model::{Label, ListPool, Mark, OperatorClass, RequestId, SharedList, Work};
use crate::time::Nanos;

/// Few enough to stay in the CPU's cache between being decoded and being used.
const BATCH_ROWS: usize = 1024;

/// Long lists are written and read in batches of about this many values, so that no column is ever in memory whole.
const BATCH_VALUES: usize = 1 << 16;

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
value!(OperatorClass, ByteArrayType, TEXT, |value| value.name().into(), |stored| {
    OperatorClass::from_name(stored.as_utf8().ok()?)
});

macro_rules! texts {
    ($($type:ty),*) => {$(
        value!($type, ByteArrayType, TEXT, |value| ByteArray::from(&**value), |stored| stored.as_utf8().ok().map(Into::into));
    )*};
}

texts!(Label, RequestId, std::sync::Arc<str>, std::rc::Rc<str>, String);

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
    /// What is kept from one row to the next while a column is read.
    type Pool: Default;
    fn values(&self) -> impl Iterator<Item = &Self::Value>;
    fn add(&mut self, value: Self::Value, pool: &mut Self::Pool);

    /// Follows the last `add` to a field.
    fn finish(&mut self, _: &mut Self::Pool) {}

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
    type Pool = ();
    fn values(&self) -> impl Iterator<Item = &V> {
        std::iter::once(self)
    }
    fn add(&mut self, value: V, (): &mut ()) {
        *self = value;
    }
}

impl<V: Value> Field for Option<V> {
    type Value = V;
    const NULLABLE: bool = true;
    const REPEATED: bool = false;
    type Pool = ();
    fn values(&self) -> impl Iterator<Item = &V> {
        self.iter()
    }
    fn add(&mut self, value: V, (): &mut ()) {
        *self = Some(value);
    }
}

impl<V: Value> Field for Vec<V> {
    type Value = V;
    const NULLABLE: bool = true;
    const REPEATED: bool = true;
    type Pool = ();
    fn values(&self) -> impl Iterator<Item = &V> {
        self.iter()
    }
    fn add(&mut self, value: V, (): &mut ()) {
        self.push(value);
    }
}

impl<V: Value + Copy + Eq + Hash> Field for SharedList<V> {
    type Value = V;
    const NULLABLE: bool = true;
    const REPEATED: bool = true;
    /// With the values so far of the list that is being read.
    type Pool = (ListPool<V>, Vec<V>);
    fn values(&self) -> impl Iterator<Item = &V> {
        self.iter()
    }
    fn add(&mut self, value: V, (_, values): &mut Self::Pool) {
        values.push(value);
    }
    fn finish(&mut self, (pool, values): &mut Self::Pool) {
        *self = pool.list(values);
        values.clear();
    }
}

/// Most columns repeat their value from one row to the next, so a conversion is reused while they do.
pub fn write<'a, F: Field + 'a>(
    mut fields: impl ExactSizeIterator<Item = &'a F>,
    mut column: SerializedColumnWriter,
) -> Result<()> {
    while fields.len() > 0 {
        let mut stored: Vec<Stored<F::Value>> = Vec::with_capacity(fields.len().min(BATCH_VALUES));
        let (mut defined, mut repeated, mut last) = (Vec::new(), Vec::new(), None);
        while stored.len() < BATCH_VALUES
            && let Some(field) = fields.next()
        {
            let start = stored.len();
            for value in field.values() {
                let again = stored.last().filter(|_| last == Some(value)).cloned();
                stored.push(again.unwrap_or_else(|| value.store()));
                last = Some(value);
            }
            let count = stored.len() - start;
            if F::NULLABLE {
                defined.extend(std::iter::repeat_n(i16::from(count > 0), count.max(1)));
            }
            if F::REPEATED {
                repeated.extend((0..count.max(1)).map(|position| i16::from(position > 0)));
            }
        }
        let (defined, repeated) = (F::NULLABLE.then_some(&defined[..]), F::REPEATED.then_some(&repeated[..]));
        column.typed::<<F::Value as Value>::Physical>().write_batch(&stored, defined, repeated)?;
    }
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
    let values_per_row = group.metadata().column(position).num_values().checked_div(group.metadata().num_rows());
    let batch_rows = (BATCH_VALUES / values_per_row.unwrap_or(1).max(1) as usize).clamp(1, BATCH_ROWS);
    let mut pool = F::Pool::default();
    Ok(Box::new(move |rows| read(rows.iter_mut().map(&field_of), &mut column, depth, batch_rows, &mut pool)))
}

/// `depth` is the definition level of a value that is there, which depends on who wrote the file.
fn read<'a, F: Field + 'a>(
    mut fields: impl ExactSizeIterator<Item = &'a mut F>,
    column: &mut ColumnReaderImpl<<F::Value as Value>::Physical>,
    depth: i16,
    batch_rows: usize,
    pool: &mut F::Pool,
) -> Result<()> {
    let (mut stored, mut defined, mut repeated) = (Vec::new(), Vec::new(), Vec::new());
    while fields.len() > 0 {
        stored.clear();
        defined.clear();
        repeated.clear();
        let (rows, _, levels) =
            column.read_records(fields.len().min(batch_rows), Some(&mut defined), Some(&mut repeated), &mut stored)?;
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
                    field.add(value.clone(), pool);
                }
            }
            if F::REPEATED
                && repeated.get(position + 1).is_none_or(|level| *level == 0)
                && let Some(field) = &mut field
            {
                field.finish(pool);
            }
        }
    }
    Ok(())
}
